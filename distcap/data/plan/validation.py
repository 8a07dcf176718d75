"""Finds out whether lanes have their parts of the validation split, while reading little more than those.

Training starts where validation ends, so no rank could make up later for a lane that lacked its part.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence

from distcap.data.formats.blocks import FIRST_READ
from distcap.data.sources.files import RangeFile
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import Document, DropReason, LaneEntry
from distcap.data.stream.scan import SourceScanner
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.shuffle import LaneShuffler
from distcap.data.stream.state import Budget, LanePosition, RunningCounts
from distcap.data.stream.tokens.tokenising import tokenised
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.format.plan.data_plan import DataPlan
from distcap.job.schema import Job, with_data

_WINDOW = 8_000

_Entries = Generator[LaneEntry, None, None]


class _SmallReads(SourceFiles):
    """A compressed file is otherwise unpacked a megabyte at a time, which is as much as a first window."""

    def open(self, index: int) -> RangeFile:
        file = super().open(index)
        file.largest_read = min(file.largest_read, FIRST_READ)
        return file


def lanes_have_their_parts(job: Job, plan: DataPlan, tokenizer: Tokenizer | None) -> bool:
    """What a lane gives in the source's order, it also gives shuffled. So no whole window is read."""
    assert plan.tokens is not None
    lanes = [number for number, lane in enumerate(plan.lanes) if lane.budgets["validation"]]
    streams, length = _hashed if plan.shuffle == "records" else _unshuffled, plan.tokens.length
    for lane, entries in zip(lanes, streams(job, plan, lanes), strict=True):
        part = plan.lanes[lane].budgets["validation"]
        # Another order can pack a special token fewer into each sequence.
        budget, counts = Budget(part + 2 * part // length + length), RunningCounts()
        with contextlib.closing(entries):
            builder = SequenceBuilder(job, budget, LanePosition(), counts)
            deque(builder.samples(tokenised(entries, job, plan.kind, tokenizer), plan.tokens), maxlen=0)
        if not budget.is_spent(counts):
            return False
    return True


def _unshuffled(job: Job, plan: DataPlan, lanes: Sequence[int]) -> Iterator[_Entries]:
    job = with_data(job, shuffle=False)
    plan = plan.model_copy(update={"shuffle": "windows", "window": _WINDOW})
    is_small = max(lane.budgets["validation"] for lane in plan.lanes) < FIRST_READ
    files = (_SmallReads if is_small else SourceFiles)(job, plan.source)
    for lane in lanes:
        with contextlib.closing(LaneShuffler(job, plan, lane, files)) as shuffler:
            yield shuffler.entries(LanePosition())


def _hashed(job: Job, plan: DataPlan, lanes: Sequence[int]) -> Iterator[_Entries]:
    """From the start of one pass, in which the later lanes' records wait for their turn."""
    records = SourceScanner(job, plan, SourceFiles(job, plan.source), lanes).in_source_order(lanes)
    waiting: dict[int, deque[Document | DropReason]] = {lane: deque() for lane in lanes}

    def entries(lane: int) -> _Entries:
        own = waiting[lane]
        while own or (record := next(records, None)):
            if own:
                yield LaneEntry(LanePosition().window, 0, False, own.popleft())
            elif record and record[0] in waiting and not isinstance(record[2], str):
                waiting[record[0]].append(record[2])

    for lane in lanes:
        yield entries(lane)
        del waiting[lane]
