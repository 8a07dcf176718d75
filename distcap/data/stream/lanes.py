"""Opens the lanes of a plan as streams of samples."""

import collections
import contextlib
from collections.abc import Generator, Iterator

from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import Sieve
from distcap.data.stream.forming import ArrayFormer, Budget, TokenFormer
from distcap.data.stream.replay import Replay
from distcap.data.stream.samples import counts_at, state_at
from distcap.data.stream.sequences import LaneState
from distcap.data.stream.shuffle import Windows
from distcap.data.stream.tokenizer import Tokenizer
from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.store.data_plan import DataPlan, LaneCounts, TokenPlan
from distcap.store.records import Split
from distcap.store.sample import Cursor, Sample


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
        self._job = job
        self._plan = plan
        if plan.kind == "sequences":
            self._replay = Replay(job, plan)
            return
        self._files = SourceFiles(job, plan.source)
        self._sieve = Sieve(job, plan.kind, plan.column, plan.tokens.vocab_size if plan.tokens else 0)
        self._former: TokenFormer | ArrayFormer = ArrayFormer()
        if plan.tokens is not None:
            self._former = TokenFormer(job, plan.kind, plan.tokens, tokenizer or _pinned(plan.tokens, job))

    def open(self, split: Split, lane: int, cursor: Cursor | None = None) -> LaneReader:
        """The samples that follow the one that carried the cursor; with none, the whole split of the lane."""
        return LaneReader(self._split(split, lane, cursor))

    def _split(self, split: Split, lane: int, cursor: Cursor | None) -> Generator[Sample, None, LaneCounts]:
        state = state_at(cursor)
        budgets = self._plan.lanes[lane].budgets
        in_docs = split == "train" and self._job.data.max_docs is not None
        limit = budgets.get(split)
        budget = Budget(docs=limit) if in_docs else Budget(tokens=limit)
        if self._plan.kind == "sequences":
            yield from self._replay.samples(split, lane, state, budget)
        elif split == "train" or limit:
            if split == "train" and not cursor and (held_out := budgets.get("validation")):
                state = self._after_validation(lane, held_out)
            yield from self._samples(lane, state, budget)
        return counts_at(state, in_docs, self._plan.seven_bit)

    def _after_validation(self, lane: int, tokens: int) -> LaneState:
        """The rest of a document that validation began is used by neither split."""
        end = LaneState()
        collections.deque(self._samples(lane, end, Budget(tokens=tokens)), maxlen=0)
        return LaneState(end.window, end.place + (end.offset > 0), at_end=end.at_end)

    def _samples(self, lane: int, state: LaneState, budget: Budget) -> Iterator[Sample]:
        if state.at_end:
            return
        job, plan = self._job, self._plan
        key = (job.seed, lane) if job.data.shuffle else None
        windows = Windows(self._files, plan.lanes[lane].pieces, self._sieve, plan.window, key)
        with contextlib.closing(windows.entries(state.window, state.place)) as entries:
            yield from self._former.samples(entries, state, budget)


def _pinned(plan: TokenPlan, job: Job) -> Tokenizer:
    tokenizer = Tokenizer(plan.tokenizer, plan.revision, job)
    if tokenizer.vocabulary != plan.vocabulary:
        raise DistcapError(
            f"the vocabulary of {plan.tokenizer} changed since the job was planned. "
            "Put the planned tokenizer back, or choose a new output."
        )
    return tokenizer
