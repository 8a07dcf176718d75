"""Opens the lanes of a plan as streams of samples: read and shuffle, tokenise, build sequences."""

import collections
import contextlib
from collections.abc import Generator, Iterator

from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.replay import Replay
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.shuffle import LaneShuffler
from distcap.data.stream.state import Budget, LanePosition, RunningCounts
from distcap.data.stream.tokenising import tokenised
from distcap.data.stream.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan, LaneCounts, TokenPlan
from distcap.format.records import Split
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job


class LaneReader(Iterator[Sample]):
    """One split of one lane. Nothing is read before the first sample is asked for."""

    def __init__(self, samples: Generator[Sample, None, LaneCounts]) -> None:
        self._samples = samples
        self.counts = LaneCounts()
        """Valid once the reader is exhausted. It covers the split from its start, wherever it was opened."""

    def __next__(self) -> Sample:
        try:
            return next(self._samples)
        except StopIteration as end:
            self.counts = end.value or self.counts
            raise

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # Another thread is still inside it, and is being abandoned.
            self._samples.close()


class Lanes:
    def __init__(self, job: Job, plan: DataPlan, tokenizer: Tokenizer | None = None) -> None:
        self._job, self._plan = job, plan
        self._replay = Replay(job, plan) if plan.kind == "sequences" else None
        if self._replay is None:
            self._files = SourceFiles(job, plan.source)
            self._tokenizer = tokenizer or (_planned_tokenizer(plan.tokens, job) if plan.tokens else None)

    def open(self, split: Split, lane: int, cursor: Cursor | None = None) -> LaneReader:
        """The samples that follow the one that carried the cursor; with none, the whole split of the lane."""
        return LaneReader((self._replay.read if self._replay else self._read)(split, lane, cursor))

    def _read(self, split: Split, lane: int, cursor: Cursor | None) -> Generator[Sample, None, LaneCounts]:
        starts_training = split == "train" and not cursor
        start = self._after_validation(lane) if starts_training else LanePosition.from_cursor(cursor)
        budget, counts = Budget.of(self._job, self._plan, split, lane), RunningCounts.from_cursor(cursor)
        builder = SequenceBuilder(self._job, budget, start, counts)
        if split == "train" or budget.limit:
            yield from self._samples(lane, builder)
        return counts.final(budget, builder.position.at_end, self._plan.seven_bit)

    def _after_validation(self, lane: int) -> LanePosition:
        """The rest of a document that validation began is used by neither split."""
        budget = Budget.of(self._job, self._plan, "validation", lane)
        builder = SequenceBuilder(self._job, budget, LanePosition(), RunningCounts())
        if budget.limit:
            collections.deque(self._samples(lane, builder), maxlen=0)
        end = builder.position
        return LanePosition(end.window, end.entry + (end.offset > 0), at_end=end.at_end)

    def _samples(self, lane: int, builder: SequenceBuilder) -> Iterator[Sample]:
        job, plan = self._job, self._plan
        with contextlib.closing(
            LaneShuffler(job, plan, lane, self._files).entries(builder.position)
        ) as entries:
            yield from builder.samples(tokenised(entries, job, plan.kind, self._tokenizer), plan.tokens)


def _planned_tokenizer(plan: TokenPlan, job: Job) -> Tokenizer | None:
    if not plan.tokenizer:
        return None
    tokenizer = Tokenizer(plan.tokenizer, plan.revision, job)
    if tokenizer.vocabulary != plan.vocabulary:
        raise DistcapError(
            f"the vocabulary of {plan.tokenizer} changed since the job was planned. "
            "Put the planned tokenizer back, or choose a new output."
        )
    return tokenizer
