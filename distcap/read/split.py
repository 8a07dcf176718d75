"""One split of one output: its shards, and how sequences and rows are numbered through them."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError, suggestion
from distcap.format.names import JSON_MEMBER, MANIFEST_PATH, TOKENS_MEMBER
from distcap.format.output.reader import Output, StoredSample
from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.records import VERIFY, DamageError, Split
from distcap.format.row_selection import RowSelection
from distcap.format.shard.receipt import Receipt, ShardEntry
from distcap.job.quantities import first_few
from distcap.job.site_names import our_spelling
from distcap.storage.background import map_ahead
from distcap.storage.local import LocalFolder
from distcap.storage.memory import MemoryFolder

IntArray = NDArray[np.int64]

SCAN_BYTES = 4_000_000
_SCAN_SAMPLES = 256
_RECEIPTS_KEPT = 32
_HOOKS_SHOWN = 8


def starts_of(counts: Iterable[int]) -> IntArray:
    """Where each of some consecutive parts begins, and then where the last one ends."""
    return np.cumsum([0, *counts], dtype=np.int64)


def part_at(starts: IntArray, number: int) -> tuple[int, int]:
    """The part that holds a number, and the number's offset in it."""
    part = int(np.searchsorted(starts, number, side="right")) - 1
    return part, number - int(starts[part])


def by_part(starts: IntArray, numbers: IntArray) -> Iterator[tuple[int, slice]]:
    """Each part that holds some of the sorted numbers, and which of them."""
    cuts = np.searchsorted(numbers, starts)
    for part in np.flatnonzero(np.diff(cuts)).tolist():
        yield part, slice(int(cuts[part]), int(cuts[part + 1]))


class StoredSplit:
    """Its counts come from the manifest alone."""

    def __init__(self, output: Output, split: str) -> None:
        self.output, self.manifest, self.split = output, output.manifest, cast(Split, split)
        self.name, self.hooks = output.folder.name, output.manifest.hooks
        self.is_local = isinstance(output.folder, LocalFolder | MemoryFolder)
        self.entries = output.shards(split)
        # No count exceeds its shard's bytes, so this also keeps every sum below within int64.
        if sum(entry.bytes for entry in self.entries) >= 2**60:
            raise self._damaged("its shards claim more than an exabyte")
        self.sequence_starts = starts_of(entry.sequences for entry in self.entries)
        self.totals = self.manifest.totals[self.split]
        if self.totals.sequences != self.sequences:
            raise self._damaged("its shards do not add up to its totals")
        self._row_starts: dict[tuple[str, bool], IntArray] = {}
        self._leading_rows: dict[tuple[int, str, int], NDArray[Any]] = {}
        entries = self.entries
        self._receipt = functools.lru_cache(_RECEIPTS_KEPT)(lambda shard: output.receipt(entries[shard]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self.output, self.split)

    @property
    def sequences(self) -> int:
        return int(self.sequence_starts[-1])

    def hook_named(self, asked: str) -> str:
        """The stored name of a hook, which may be given in SAELens's spelling."""
        for name in (asked, our_spelling(asked)):
            if name in self.hooks:
                return name
        raise unknown_hook(self.name, asked, self.hooks)

    def row_starts(self, hook: str, skip_special: bool = False) -> IntArray:
        """Of each shard."""
        if (hook, skip_special) not in self._row_starts:
            counts = [
                entry.rows_of(hook) - skip_special * entry.special_rows_of(hook) for entry in self.entries
            ]
            if min(counts, default=0) < 0:
                raise self._damaged("a shard has more special rows than rows")
            self._row_starts[hook, skip_special] = starts_of(counts)
        return self._row_starts[hook, skip_special]

    def rows(self, hook: str, skip_special: bool = False) -> int:
        return int(self.row_starts(hook, skip_special)[-1])

    def selection(self, hook: str) -> RowSelection:
        return self.manifest.selections.of(hook)

    def positions_member(self, hook: str) -> str | None:
        """The member that lists the positions of a hook's rows. None if they count from 0, or are pooled."""
        return self.manifest.selections.positions_member(hook)

    def is_pooled(self, hook: str) -> bool:
        return self.selection(hook).pool is not None

    def leading_rows(self, shard: int, receipt: Receipt, hook: str, positions: int) -> IntArray:
        """For each sequence of a shard, how many of its rows are of its first `positions` positions."""
        if (member := self.positions_member(hook)) is None:
            return np.minimum(row_counts(receipt, self.hooks[hook]), positions)
        key = shard, member, positions
        if key not in self._leading_rows:  # Kept, since they take a read for each sequence.
            stored = self.output.contents(receipt, [member])[member]
            counts = np.array([np.frombuffer(raw, "<i4").searchsorted(positions) for raw in stored])
            self._leading_rows[key] = counts.astype(np.min_scalar_type(positions))
        return self._leading_rows[key].astype(np.int64)

    def row_bytes(self, hooks: Sequence[str]) -> int:
        return sum(self.hooks[hook].row_bytes for hook in hooks)

    def peak(self, hook: str, skip_special: bool = False) -> float:
        """The largest magnitude in a hook's rows, or 0 where there are no statistics."""
        found = self.output.statistics(self.split, hook, "content" if skip_special else "all")
        return max((float(np.abs(found[end]).max()) for end in ("min", "max") if end in found), default=0.0)

    def entry_of(self, sequence: int) -> ShardEntry:
        return self.entries[part_at(self.sequence_starts, sequence)[0]]

    def sample(self, sequence: int, hooks: Sequence[str] = (), located: Sequence[str] = ()) -> StoredSample:
        shard, offset = part_at(self.sequence_starts, sequence)
        return next(self.output.samples(self.entries[shard], hooks, [offset], self._receipt(shard), located))

    def scan(
        self, hooks: Sequence[str], entries: Iterable[ShardEntry]
    ) -> Iterator[tuple[ShardEntry, StoredSample]]:
        """Every sample of these shards in order, read a little ahead."""
        output = self.output
        wanted = {JSON_MEMBER, TOKENS_MEMBER, *(name for hook in hooks for name in self.hooks[hook].members)}

        def runs() -> Iterator[tuple[Receipt, range]]:
            for receipt in map(output.receipt, entries):
                count = receipt.shard.sequences
                size = sum(sum(index.sizes) for name, index in receipt.members.items() if name in wanted)
                step = max(1, min(_SCAN_SAMPLES, SCAN_BYTES * count // max(size, 1)))
                for first in range(0, count, step):
                    yield receipt, range(first, min(first + step, count))

        def read(run: tuple[Receipt, range]) -> list[tuple[ShardEntry, StoredSample]]:
            receipt, indices = run
            return [(receipt.shard, s) for s in output.samples(receipt.shard, hooks, indices, receipt)]

        for samples in map_ahead(read, runs(), min(output.folder.requests_at_once, 8)):
            yield from samples

    def _damaged(self, reason: str) -> DamageError:
        where = self.output.folder.where(MANIFEST_PATH)
        return DamageError(f"is damaged ({reason})", key=where, remedy=VERIFY)


def row_counts(receipt: Receipt, hook: HookRecord) -> IntArray:
    """Of each sample in a shard."""
    return np.array(receipt.members[hook.members[0]].sizes, np.int64) // hook.layout[0].row_bytes


def is_pair(hook: HookRecord) -> bool:
    """Logits stay values and indices: a zero in place of the others would be a likely token."""
    return hook.site == "logits"


def dense_rows(hook: HookRecord, sample: StoredSample) -> NDArray[Any]:
    return decode(hook, [sample.members[name] for name in hook.members])


def unknown_hook(output: str, asked: object, hooks: Collection[str]) -> DistcapError:
    return DistcapError(
        f"{output} has no hook {asked!r}.{suggestion(str(asked), hooks)} {describe_hooks(hooks)}"
    )


def describe_hooks(hooks: Collection[str]) -> str:
    if not hooks:
        return "The output holds tokens only."
    return f"The hooks are {first_few(hooks, _HOOKS_SHOWN)}."
