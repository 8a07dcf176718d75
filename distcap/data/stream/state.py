"""Where a lane stands and what it has counted so far, and the cursor that records both."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

from distcap.format.plan.data_plan import DataPlan, LaneCounts
from distcap.format.records import Split
from distcap.format.shard.sample import Cursor, DocSpan
from distcap.job.schema import Job

WindowStart = Sequence[Any]
"""`[number, next piece, [[piece, *read position], ...]]`: what is needed to read a shuffle window again."""

# Receipts hold a cursor as one list of these values, so neither order may change.
_POSITION = ("window", "entry", "offset", "separator_due", "at_end")
_COUNTS = ("ordinal", "tokens", "finished_docs", "docs", "last_doc", "truncated", "source_bytes", "dropped")
_position_values, _count_values = attrgetter(*_POSITION), attrgetter(*_COUNTS)
_FIRST_SPARE_ORDINAL = 9 * 10**8


class LanePosition(NamedTuple):
    """The first token of a lane that is in no sequence yet."""

    window: WindowStart = (0, 0, ())
    entry: int = 0
    """The document's index in the shuffled window."""
    offset: int = 0
    """The token's index in the document."""
    separator_due: bool = False
    at_end: bool = False

    @classmethod
    def from_cursor(cls, cursor: Cursor | None) -> Self:
        return cls(**dict(zip(_POSITION, cursor["lane"], strict=False))) if cursor else cls()

    def cursor_values(self) -> list[Any]:
        return list(_position_values(self))


class ReplayPosition(NamedTuple):
    """The next sample in a lane of another job's output."""

    shard: int = 0
    sample: int = 0
    at_end: bool = False

    @classmethod
    def from_cursor(cls, cursor: Cursor | None) -> Self:
        if not cursor:
            return cls()
        (shard,), sample, _, _, at_end = cursor["lane"][: len(_POSITION)]
        return cls(shard, sample, at_end)

    def cursor_values(self) -> list[Any]:
        return [[self.shard], self.sample, 0, False, self.at_end]


@dataclass(slots=True)
class RunningCounts:
    """What one split of a lane has given so far. Only its own methods change it."""

    ordinal: int = 0
    """The next sequence's."""
    tokens: int = 0
    finished_docs: int = 0
    """What `data.max_docs` counts."""
    docs: int = 0
    """Those with a token in a sample."""
    last_doc: list[str | int] | None = None
    """The last of those, so that one that goes on in the next sample is counted once."""
    truncated: int = 0
    source_bytes: int = 0
    dropped: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_cursor(cls, cursor: Cursor | None) -> Self:
        return cls(**dict(zip(_COUNTS, cursor["lane"][len(_POSITION) :], strict=True))) if cursor else cls()

    def cursor(self, position: LanePosition | ReplayPosition) -> Cursor:
        return {"lane": [*position.cursor_values(), *_count_values(self)]}

    def drop(self, reason: str) -> None:
        self.dropped = self.dropped | {reason: self.dropped.get(reason, 0) + 1}  # Cursors hold the old one.

    def finish_docs(self, count: int = 1, truncated: bool = False) -> None:
        self.finished_docs += count
        self.truncated += truncated

    def add_sequence(self, length: int, ordinal: int | None = None) -> int:
        """Returns its ordinal: the next one, unless it brings its own."""
        ordinal = self.ordinal if ordinal is None else ordinal
        self.ordinal = ordinal + 1 if ordinal < _FIRST_SPARE_ORDINAL else self.ordinal
        self.tokens += length
        return ordinal

    def spare_ordinal(self) -> int:
        """For the rest of a sequence that an earlier budget cut short. It moves no other sequence's key."""
        return _FIRST_SPARE_ORDINAL + self.finished_docs % 10**8

    def repeat_tokens(self, count: int) -> None:
        """The next sequence repeats tokens that are counted already."""
        self.tokens -= count

    def recount_bytes(self, source_bytes: int) -> None:
        self.source_bytes = source_bytes

    def add_sample(self, spans: Sequence[DocSpan], source_bytes: int) -> None:
        self.source_bytes += source_bytes
        if spans:
            goes_on = spans[0]["offset"] > 0 and self.last_doc == _identity(spans[0])
            self.docs, self.last_doc = self.docs + len(spans) - goes_on, _identity(spans[-1])

    def add_array(self, length: int, source_bytes: int) -> int:
        """An array is a document, a sequence and a sample at once."""
        self.finish_docs()
        self.docs, self.source_bytes = self.docs + 1, self.source_bytes + source_bytes
        return self.add_sequence(length)

    def final(self, budget: "Budget", at_end: bool, seven_bit: bool) -> LaneCounts:
        return LaneCounts(
            docs=self.docs,
            dropped=dict(sorted(self.dropped.items())),
            truncated=self.truncated,
            source_bytes=self.source_bytes,
            lost_bits=self.source_bytes * seven_bit,
            budget_used=budget.used(self),
            exhausted=at_end,
        )


def _identity(span: DocSpan) -> list[str | int]:
    return [span["file"], span["byte"], span["row"]]


class LaneEnding(NamedTuple):
    counts: LaneCounts
    cursor: Cursor | None
    """Where the lane goes on under a larger budget."""


class Budget(NamedTuple):
    """How much one split of a lane may take."""

    limit: int | None = None
    in_docs: bool = False

    @classmethod
    def of(cls, job: Job, plan: DataPlan, split: Split, lane: int, limit: int | None = None) -> Self:
        """The plan's, unless another limit is given."""
        limit = plan.lanes[lane].budgets.get(split) if limit is None else limit
        return cls(limit, split == "train" and job.data.max_docs is not None)

    def used(self, counts: RunningCounts) -> int:
        return counts.finished_docs if self.in_docs else counts.tokens

    def is_spent(self, counts: RunningCounts) -> bool:
        return self.limit is not None and self.used(counts) >= self.limit
