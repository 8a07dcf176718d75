"""One split of one output: its shards, and how sequences and rows are numbered through them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from distcap.store.folders.local import LocalFolder
from distcap.store.names import MANIFEST_PATH
from distcap.store.output import Output, StoredSample
from distcap.store.receipt import ShardEntry
from distcap.store.records import DamageError, Split

Numbers = NDArray[np.int64]

_RECEIPTS_KEPT = 32


def starts_of(counts: Iterable[int]) -> Numbers:
    """Where each of some consecutive parts begins, and then where the last one ends."""
    return np.cumsum([0, *counts], dtype=np.int64)


def part_at(starts: Numbers, number: int) -> tuple[int, int]:
    """The part that holds a number, and the number's place in it."""
    part = int(np.searchsorted(starts, number, side="right")) - 1
    return part, number - int(starts[part])


def by_part(starts: Numbers, numbers: Numbers) -> Iterator[tuple[int, slice]]:
    """Each part that holds some of the rising numbers, and which of them."""
    cuts = np.searchsorted(numbers, starts)
    for part in np.flatnonzero(np.diff(cuts)).tolist():
        yield part, slice(int(cuts[part]), int(cuts[part + 1]))


class StoredSplit:
    """Its counts come from the manifest alone."""

    def __init__(self, output: Output, split: str) -> None:
        self.output, self.manifest, self.split = output, output.manifest, cast(Split, split)
        self.name, self.hooks = output.folder.name, output.manifest.hooks
        self.is_local = isinstance(output.folder, LocalFolder)
        self.entries = output.shards(split)
        # No count exceeds its shard's bytes, so this also keeps every sum below within int64.
        if sum(entry.bytes for entry in self.entries) >= 2**60:
            raise self._damaged("its shards claim more than an exabyte")
        self.sequence_starts = starts_of(entry.sequences for entry in self.entries)
        self.totals = self.manifest.totals[self.split]
        if self.totals.sequences != self.sequences:
            raise self._damaged("its shards do not add up to its totals")
        self._row_starts: dict[tuple[str, bool], Numbers] = {}
        entries = self.entries
        self._receipt = functools.lru_cache(_RECEIPTS_KEPT)(lambda shard: output.receipt(entries[shard]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self.output, self.split)

    @property
    def sequences(self) -> int:
        return int(self.sequence_starts[-1])

    def row_starts(self, hook: str, skip_special: bool = False) -> Numbers:
        """Of each shard."""
        if (hook, skip_special) not in self._row_starts:
            counts = [entry.rows_of(hook) - skip_special * entry.special_rows for entry in self.entries]
            if min(counts, default=0) < 0:
                raise self._damaged("a shard has more special rows than rows")
            self._row_starts[hook, skip_special] = starts_of(counts)
        return self._row_starts[hook, skip_special]

    def rows(self, hook: str, skip_special: bool = False) -> int:
        return int(self.row_starts(hook, skip_special)[-1])

    def row_bytes(self, hooks: Sequence[str]) -> int:
        return sum(self.hooks[hook].row_bytes for hook in hooks)

    def peak(self, hook: str, skip_special: bool = False) -> float:
        """The largest magnitude in a hook's rows, or 0 where there are no statistics."""
        found = self.output.statistics(self.split, hook, "content" if skip_special else "all")
        return max((float(np.abs(found[end]).max()) for end in ("min", "max") if end in found), default=0.0)

    def entry_of(self, sequence: int) -> ShardEntry:
        return self.entries[part_at(self.sequence_starts, sequence)[0]]

    def sample(self, sequence: int, hooks: Sequence[str] = ()) -> StoredSample:
        shard, place = part_at(self.sequence_starts, sequence)
        return next(self.output.samples(self.entries[shard], hooks, [place], self._receipt(shard)))

    def _damaged(self, reason: str) -> DamageError:
        where = self.output.folder.where(MANIFEST_PATH)
        return DamageError(f"{where} is damaged ({reason}). Run `distcap verify` on the output.")
