"""Reads any rows of some hooks of a split, and none of the other hooks' bytes unless that is cheaper."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.output.reader import GAP_BYTES, Output
from distcap.format.plan.hooks import Member
from distcap.format.shard.receipt import Receipt, ShardEntry
from distcap.read.fetching import ByteTarget, fetch_local, fetch_remote, requests_for
from distcap.read.split import IntArray, StoredSplit, by_part, part_at, row_counts, starts_of
from distcap.storage.background import in_background, map_ahead

MemberArrays = Mapping[str, NDArray[Any]]
"""By member, `[rows, columns]` as stored."""

INDEX_BYTES = 64_000_000
_MIN_INDEXES = 32
_GAP_FOR_TINY = 256_000
_TINY_REMOTE, _TINY_LOCAL = 64_000, 8_000  # Members below these sizes are read in whole ranges of the tar.
_LOCAL_THREADS = 4 if (os.cpu_count() or 1) > 2 else 2  # More than the cores only contend for the GIL.
_TASK_BYTES = 8_000_000
_REMOTE_STEP_BYTES = 128_000_000  # Each step's end cuts a request in two.
_MANY_REQUESTS = 50_000

_log = logging.getLogger(__name__)


class Skip(NamedTuple):
    """The rows to leave out that are known without reading them."""

    special: bool = False
    first: int = 0
    """This many positions at the start of each sequence."""


NO_SKIP = Skip()


@dataclass(frozen=True, slots=True)
class RowIndex:
    """Where the rows of aligned hooks lie in one tar. Rows are counted through the shard."""

    starts: IntArray
    """Each sequence's first row, and then the shard's end."""
    offsets: dict[str, IntArray]
    """By member, the byte at which each sequence's rows begin."""
    kept_before: IntArray
    """For each skipped row, how many kept rows precede it."""

    def stored_rows(self, kept_rows: IntArray) -> IntArray:
        """Rows that were counted without the skipped ones, counted with them."""
        return kept_rows + np.searchsorted(self.kept_before, kept_rows, side="right")

    def runs(self, rows: IntArray) -> tuple[IntArray, IntArray]:
        """Cut sorted rows into runs that lie side by side in the tar: each one's first index and sequence."""
        sequences = np.searchsorted(self.starts, rows, side="right") - 1
        first = np.ones(len(rows), bool)
        first[1:] = (rows[1:] - rows[:-1] != 1) | (sequences[1:] != sequences[:-1])
        firsts = np.flatnonzero(first)
        return firsts, sequences[firsts]

    def bytes_at(self, member: Member, sequences: IntArray, rows: IntArray) -> IntArray:
        return self.offsets[member.name][sequences] + (rows - self.starts[sequences]) * member.row_bytes


def allocate(members: Sequence[Member], rows: int) -> MemberArrays:
    return {member.name: np.empty((rows, member.columns), member.dtype) for member in members}


def index_bytes(entry: ShardEntry, members: int, skip: Skip) -> int:
    """About the memory that a shard's index takes."""
    special = max([entry.special_rows, *(entry.own_special_rows or {}).values()])
    return 1000 + 8 * (entry.sequences * (1 + members + skip.first) + special)


def index_of(
    output: Output,
    receipt: Receipt,
    hooks: Sequence[str],
    skip_special: bool = False,
    leading: IntArray | None = None,
) -> RowIndex:
    """`leading` is how many rows to skip at the start of each sequence."""
    damage = output.damaged(receipt.shard, "has a receipt that does not fit its hooks")
    offsets, counts = {}, {}
    for hook in hooks:
        record = output.manifest.hooks[hook]
        counts[hook] = row_counts(receipt, record)
        for member in record.layout:
            index = receipt.members[member.name]
            if not np.array_equal(index.sizes, counts[hook] * member.row_bytes):
                raise damage
            offsets[member.name] = np.array(index.offsets, np.int64)
        if not np.array_equal(counts[hook], counts[hooks[0]]):
            raise unaligned(hooks[0], hook)
    starts = starts_of(counts[hooks[0]].tolist())
    special = np.array(receipt.special_rows_of(hooks[0]), np.int64)
    if (np.diff(special, append=starts[-1]) <= 0).any():
        raise damage
    skipped = special if skip_special else special[:0]
    if leading is not None:
        firsts = np.repeat(starts[:-1] - (np.cumsum(leading) - leading), leading) + np.arange(leading.sum())
        skipped = np.union1d(skipped, firsts)
    return RowIndex(starts, offsets, skipped - np.arange(len(skipped)))


def unaligned(hook: str, other: str, what: str = "number of rows") -> DistcapError:
    return DistcapError(
        f"{hook!r} and {other!r} differ in their {what}, so their rows cannot be aligned. "
        "Read them one at a time."
    )


def require_same_positions(one: tuple[StoredSplit, str], other: tuple[StoredSplit, str], skip: Skip) -> None:
    """Hooks with one row a sequence line up too, as long as no row is left out of one of them."""
    ours, theirs = (split.selection(hook) for split, hook in (one, other))
    if ours == theirs:
        return
    skips = skip.first or any(
        split.rows(hook, skip.special) < split.rows(hook) for split, hook in (one, other)
    )
    if skips or not (ours.is_one_row and theirs.is_one_row):
        raise unaligned(one[1], other[1], f"positions ({ours}, and {theirs})")


class RowReader:
    """For hooks whose rows are aligned. It reads a shard's receipt when it first needs that shard."""

    def __init__(
        self, split: StoredSplit, hooks: Sequence[str], skip: Skip = NO_SKIP, memory: int = INDEX_BYTES
    ) -> None:
        """`memory` is for the shards' indexes."""
        if skip.first and (pooled := next(filter(split.is_pooled, hooks), None)):
            raise DistcapError(
                f"a row of {pooled!r} in {split.name} is pooled over positions, so skip_first cannot apply",
                remedy="Leave it out.",
            )
        for hook in hooks[1:]:
            require_same_positions((split, hooks[0]), (split, hook), skip)
        self.split, self.hooks, self._skip, self._memory = split, hooks, skip, memory
        self.members = [member for hook in hooks for member in split.hooks[hook].layout]
        self.row_starts = split.row_starts(hooks[0])
        self.widest_row = max(member.row_bytes for member in self.members)
        largest = max((index_bytes(entry, len(self.members), skip) for entry in split.entries), default=1)
        self.indexes_kept = max(_MIN_INDEXES, memory // largest)
        self.index: Callable[[int], RowIndex] = functools.lru_cache(self.indexes_kept)(
            functools.partial(_shard_index, split, hooks, skip)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.split, self.hooks, self._skip, self._memory)

    @functools.cached_property
    def kept_starts(self) -> IntArray:
        """Of each shard, counted without the rows that are skipped."""
        if not self._skip.first:
            return self.split.row_starts(self.hooks[0], self._skip.special)
        # The manifest does not count these, so every receipt is read.
        listed = self.split.positions_member(self.hooks[0])
        if listed and not self.split.is_local and self.split.sequences > _MANY_REQUESTS:
            _log.warning(
                "skip_first reads the stored positions of all %s sequences of %s before the first batch",
                *(f"{self.split.sequences:,}", self.split.name),
            )
        shards, ahead = range(len(self.split.entries)), self.split.output.folder.requests_at_once
        indexes = map_ahead(self.index, shards, ahead)
        return starts_of(int(index.starts[-1]) - len(index.kept_before) for index in indexes)

    def rows_of(self, sequence: int) -> range:
        shard, offset = part_at(self.split.sequence_starts, sequence)
        return range(*(self.row_starts[shard] + self.index(shard).starts[offset : offset + 2]))

    def sequence_at(self, row: int) -> tuple[int, int]:
        """The sequence that holds a row, and the row's offset among that sequence's rows."""
        shard, row_in_shard = part_at(self.row_starts, row)
        sequence, offset = part_at(self.index(shard).starts, row_in_shard)
        return int(self.split.sequence_starts[shard]) + sequence, offset

    def stored_rows(self, kept_rows: IntArray) -> IntArray:
        """Sorted rows that were counted without the skipped ones, counted with them."""
        starts, rows = self.kept_starts, np.empty_like(kept_rows)
        for shard, which, index in self._by_shard(starts, kept_rows):
            rows[which] = self.row_starts[shard] + index.stored_rows(kept_rows[which] - starts[shard])
        return rows

    def read(self, rows: IntArray, into: MemberArrays, stop: threading.Event | None = None) -> MemberArrays:
        """Put sorted rows at the top of `into`. Once `stop` is set, the rest is left unread."""
        if self.split.is_local:
            threads = min(_LOCAL_THREADS, 1 + len(rows) * self.widest_row // _TASK_BYTES)
        else:
            threads = min(self.split.output.folder.requests_at_once, len(rows))
        _run_all(self._tasks(rows, into), threads, stop or threading.Event())
        return into

    def _by_shard(self, starts: IntArray, rows: IntArray) -> Iterator[tuple[int, slice, RowIndex]]:
        parts = list(by_part(starts, rows))
        ahead = min(len(parts), self.split.output.folder.requests_at_once)
        return map_ahead(lambda part: (*part, self.index(part[0])), parts, ahead)

    def _tasks(self, rows: IntArray, into: MemberArrays) -> Iterator[Callable[[], None]]:
        output = self.split.output
        step = max(1, (_TASK_BYTES if self.split.is_local else _REMOTE_STEP_BYTES) // self.widest_row)
        for shard, which, index in self._by_shard(self.row_starts, rows):
            entry = self.split.entries[shard]
            member_bytes = self.widest_row * int(index.starts[-1]) // entry.sequences
            for first in range(which.start, which.stop, step):
                targets = self._targets(
                    index, rows[first : min(first + step, which.stop)] - self.row_starts[shard], into, first
                )
                if self.split.is_local:
                    gap = GAP_BYTES if member_bytes < _TINY_LOCAL else None
                    yield functools.partial(fetch_local, output, entry, targets, gap)
                else:
                    for request in requests_for(
                        targets, _GAP_FOR_TINY if member_bytes < _TINY_REMOTE else GAP_BYTES
                    ):
                        yield functools.partial(fetch_remote, output, entry, request)

    def _targets(self, index: RowIndex, rows: IntArray, into: MemberArrays, first: int) -> list[ByteTarget]:
        firsts, sequences = index.runs(rows)
        targets: list[ByteTarget] = []
        for member in self.members:
            target = into[member.name][first : first + len(rows)].data.cast("B")
            cuts = [*(firsts * member.row_bytes).tolist(), len(target)]
            offsets = index.bytes_at(member, sequences, rows[firsts]).tolist()
            targets += [(at, target[a:b]) for at, a, b in zip(offsets, cuts, cuts[1:], strict=False)]
        return sorted(targets, key=itemgetter(0)) if len(self.members) > 1 else targets


def _shard_index(split: StoredSplit, hooks: Sequence[str], skip: Skip, shard: int) -> RowIndex:
    receipt = split.output.receipt(split.entries[shard])
    leading = split.leading_rows(shard, receipt, hooks[0], skip.first) if skip.first else None
    return index_of(split.output, receipt, hooks, skip.special, leading)


def _run_all(tasks: Iterator[Callable[[], None]], threads: int, stop: threading.Event) -> None:
    """Each thread takes the next task when it is free, so that one slow request holds up no other."""
    lock, failed = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stop.is_set() and not failed.is_set():
                with lock:
                    task = next(tasks, None)
                if task is None:
                    return
                task()
        except BaseException:
            failed.set()
            raise

    others = [in_background(work) for _ in range(threads - 1)]
    work()
    for other in others:
        other.result()
