"""Opens the lanes of a plan as streams of samples: read and shuffle, tokenise, build sequences."""

import collections
import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import LaneEntry
from distcap.data.stream.media import MediaBuilder, MediaDecoder, Place
from distcap.data.stream.replay import Replay
from distcap.data.stream.scan import SourceScanner
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.shuffle import LaneShuffler
from distcap.data.stream.state import Budget, LaneEnding, LanePosition, RunningCounts
from distcap.data.stream.tokens.tokenising import tokenised
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.format.names import LaneId
from distcap.format.plan.budgets import overrun_of
from distcap.format.plan.data_plan import DataPlan, LaneCounts, TokenPlan
from distcap.format.records import Split
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job, part_jobs

_KEPT_BYTES = 128_000_000


class LaneReader(Iterator[Sample]):
    """One split of one lane. Nothing is read before the first sample is asked for."""

    def __init__(self, samples: Generator[Sample, None, LaneEnding], lane: LaneId | None = None) -> None:
        """Given the lane, it tells each sample its key."""
        self._samples, self._lane = samples, lane
        self.counts = LaneCounts()
        """Valid once the reader is exhausted. It covers the split from its start, wherever it was opened."""
        self.end: Cursor | None = None
        """Likewise: where the lane goes on under a larger budget."""

    def __next__(self) -> Sample:
        try:
            sample = next(self._samples)
        except StopIteration as end:
            self.counts, self.end = end.value or (self.counts, self.end)
            raise
        return replace(sample, key=self._lane.key(sample.ordinal)) if self._lane else sample

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # Another thread is still inside it, and is being abandoned.
            self._samples.close()


class Lanes:
    def __init__(
        self,
        job: Job,
        plan: DataPlan,
        tokenizer: Tokenizer | None = None,
        upcoming: Sequence[int] | None = None,
        place: Place | None = None,
    ) -> None:
        """`upcoming` is a hint: the lanes that the caller means to open, by default all that have work."""
        if upcoming is None:
            upcoming = [number for number, lane in enumerate(plan.lanes) if lane.load]
        self._generates = job.generation is not None
        self._source: Replay | _Documents | _Mixture
        if plan.parts:
            self._source = _Mixture(job, plan, upcoming, place)
        elif plan.kind == "sequences":
            self._source = Replay(job, plan)
        else:
            tokenizer = tokenizer or (_planned_tokenizer(plan.tokens, job) if plan.tokens else None)
            self._source = _Documents(job, plan, tokenizer, upcoming, place)

    def open(
        self, split: Split, lane: int, cursor: Cursor | None = None, limit: int | None = None
    ) -> LaneReader:
        """The samples that follow the one that carried the cursor; with none, the whole split of the lane.

        `limit` stands in for the lane's budget.
        """
        named = LaneId(split, lane) if self._generates else None
        return LaneReader(self._source.read(split, lane, cursor, limit), named)


class _Mixture:
    """The lanes of the parts, one part after another. A part is opened when its first lane is."""

    def __init__(self, job: Job, plan: DataPlan, upcoming: Sequence[int], place: Place | None) -> None:
        self._parts = list(zip(plan.parts, plan.part_lanes, part_jobs(job), plan.part_plans, strict=True))
        self._upcoming, self._place = upcoming, place
        self._opened: dict[str, Lanes] = {}

    def read(
        self, split: Split, lane: int, cursor: Cursor | None, limit: int | None = None
    ) -> Generator[Sample, None, LaneEnding]:
        part, numbers, job, plan = next(each for each in self._parts if lane in each[1])
        if part.name not in self._opened:
            upcoming = [number - numbers.start for number in self._upcoming if number in numbers]
            self._opened[part.name] = Lanes(job, plan, upcoming=upcoming, place=self._place)
        with contextlib.closing(
            self._opened[part.name].open(split, lane - numbers.start, cursor, limit)
        ) as reader:
            for sample in reader:
                for doc in sample.json["docs"]:
                    doc["source"] = part.name
                yield sample
        return LaneEnding(reader.counts, reader.end)


class _Documents:
    """The lanes of one source of documents."""

    def __init__(
        self,
        job: Job,
        plan: DataPlan,
        tokenizer: Tokenizer | None,
        upcoming: Sequence[int],
        place: Place | None,
    ) -> None:
        self._job, self._plan, self._tokenizer, self._place = job, plan, tokenizer, place
        self._files = SourceFiles(job, plan.source)
        if plan.carries_over and (own := [n for n in upcoming if plan.lanes[n].budgets["validation"]]):
            upcoming = sorted({*upcoming, *self._carrying_over_to(max(own))})
        self._decoder = MediaDecoder(job, plan.media, self._files) if plan.media else None
        self._scanner = SourceScanner(job, plan, self._files, upcoming)
        self._held_out: dict[int, int] = {}
        self._training_starts: dict[int, LanePosition] = {}
        self._idle: dict[int, LaneShuffler] = {}

    def read(
        self, split: Split, lane: int, cursor: Cursor | None, limit: int | None = None
    ) -> Generator[Sample, None, LaneEnding]:
        job, plan = self._job, self._plan
        budget, counts = Budget.of(job, plan, split, lane, limit), RunningCounts.from_cursor(cursor)
        if budget.limit == 0 or (split == "validation" and budget.limit is None):
            return LaneEnding(LaneCounts(), None)
        if split == "validation" and plan.carries_over:
            budget = Budget(self._validation_limit(lane))
        starts_training = split == "train" and not cursor
        start = self._training_start(lane) if starts_training else LanePosition.from_cursor(cursor)
        media = self._decoder and MediaBuilder(self._decoder, budget, start, counts, self._place)
        builder = media or SequenceBuilder(job, budget, start, counts)
        may_make_up = (
            budget.limit is not None and len(plan.lanes) > 1 and overrun_of(plan, budget.in_docs) > 0
        )
        with self._entries(lane, start, split == "validation" or limit is not None or may_make_up) as entries:
            if media:
                yield from media.media(entries)
            else:
                yield from builder.samples(tokenised(entries, job, plan.kind, self._tokenizer), plan.tokens)
        end = builder.position
        if split == "validation" and limit is None:
            self._held_out[lane] = counts.tokens
            # The rest of a document that validation began is used by neither split.
            self._training_starts[lane] = LanePosition(
                end.window, end.entry + (end.offset > 0), at_end=end.at_end
            )
        return LaneEnding(counts.final(budget, end.at_end, plan.seven_bit), counts.cursor(end))

    def _carrying_over_to(self, lane: int) -> list[int]:
        return [number for number in range(lane) if self._plan.lanes[number].budgets["validation"]]

    def _validation_limit(self, lane: int) -> int:
        """So that the whole split, and not each lane, ends with the sequence that reaches its budget."""
        earlier = self._carrying_over_to(lane)
        for number in earlier:
            self._training_start(number)
        due = sum(self._plan.lanes[number].budgets["validation"] for number in (*earlier, lane))
        return max(0, due - sum(self._held_out[number] for number in earlier))

    def _training_start(self, lane: int) -> LanePosition:
        if lane not in self._training_starts:
            collections.deque(self.read("validation", lane, None), maxlen=0)
        return self._training_starts.get(lane, LanePosition())

    @contextlib.contextmanager
    def _entries(self, lane: int, start: LanePosition, goes_on: bool) -> Iterator[Iterator[LaneEntry]]:
        """A lane that goes on, into training or under a larger budget, keeps its window meanwhile."""
        if self._plan.shuffle == "records":
            yield self._scanner.entries(lane, start)
            return
        shuffler = self._idle.pop(lane, None) or LaneShuffler(self._job, self._plan, lane, self._files)
        while sum(idle.held_bytes for idle in self._idle.values()) > _KEPT_BYTES:
            self._idle.popitem()[1].close()
        with contextlib.ExitStack() as on_exit:
            on_exit.callback(shuffler.close)
            yield shuffler.entries(start)
            if goes_on:
                self._idle[lane] = shuffler
                on_exit.pop_all()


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
