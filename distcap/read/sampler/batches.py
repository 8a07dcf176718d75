"""Serves batches: one half of the buffer fills in the background while they are drawn from the other."""

import itertools
import logging
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.job.quantities import format_size
from distcap.read.arguments import reporting_out_of_memory
from distcap.read.decoding import Decoded, RowDecoder
from distcap.read.rows import MemberArrays, RowReader, unaligned
from distcap.read.sampler.order import EpochOrder, Mixing
from distcap.read.sampler.schedule import Fill, Schedule
from distcap.read.split import IntArray, StoredSplit
from distcap.storage.background import in_background

T = TypeVar("T")

_log = logging.getLogger(__name__)

_STRATA = 1280  # A batch of 4,096 rows drawn from this many runs meets over 1,200 of them.
_FEW_STRATA = 256
_REMOTE_RUN_BYTES = 600_000  # Cut at the ends of sequences, such runs still average over 256 kB a request.
_GROUP_SHARDS = 256
_RUNS_PER_RECEIPT = 4
_INDEX_DIVISOR = 16  # 1/16 of the buffer is for the shards' indexes.
_BATCHES_ALIVE = 3  # The caller's last, the one being handed over, and the one being drawn.
_BOOKKEEPING_BYTES = 96  # For each row of a fill: its number, its shuffled index, and temporaries.
_MAX_FILL_ROWS = 2**22
_SPARE_BUFFERS = 2
_PREFETCH_BYTES = 1_000_000  # A smaller batch is drawn in less time than a thread takes to start.


@dataclass(frozen=True)
class BatchOptions:
    batch_size: int
    seed: int
    shuffle: bool
    epochs: int | None
    drop_last: bool
    skip_special: bool
    rank: int
    world_size: int
    start: int
    buffer: int


class _FilledBuffer(NamedTuple):
    fill: Fill
    rows: IntArray
    encoded: dict[StoredSplit, MemberArrays]
    draws: IntArray
    """Indices into `rows`, in the order in which they are served."""


class BatchSampler:
    """Validates its options on construction, and reads nothing until it is iterated."""

    def __init__(self, decoders: Sequence[RowDecoder], options: BatchOptions) -> None:
        self._decoders, self._options = decoders, options
        self._readers = _readers(decoders, options)
        lead = self._readers[0]
        self._shard_starts = lead.split.row_starts(lead.hooks[0], options.skip_special)
        rows = int(self._shard_starts[-1])
        if not rows:
            kind = "content rows" if options.skip_special else "rows"
            raise DistcapError(f"the {lead.split.split} split of {lead.split.name} has no {kind} to read.")
        self._stored_bytes = sum(reader.split.row_bytes(reader.hooks) for reader in self._readers)
        self._schedule = Schedule.of(
            rows,
            options.batch_size,
            options.rank,
            options.world_size,
            options.drop_last,
            self._fill_rows(rows),
        )
        if options.epochs is not None and options.start > (end := options.epochs * self._schedule.batches):
            raise DistcapError(f"start={options.start:,} lies past the last batch: there are {end:,}.")
        self._mixing = self._choose_mixing(rows) if options.shuffle else None

    def _fill_rows(self, rows: int) -> int:
        buffer, batch_rows = self._options.buffer, min(self._options.batch_size, rows)
        decoded = sum(decoder.decoded_row_bytes for decoder in self._decoders)
        for_batches = _BATCHES_ALIVE * batch_rows * (self._stored_bytes + decoded)
        per_row = 2 * self._stored_bytes + _BOOKKEEPING_BYTES
        least = (for_batches + batch_rows * per_row) * _INDEX_DIVISOR // (_INDEX_DIVISOR - 1)
        if buffer < least:
            _log.warning(
                "buffer=%s is too small for batches of %s rows, so about %s are used",
                *(format_size(buffer), f"{batch_rows:,}", format_size(least)),
            )
        return min(_MAX_FILL_ROWS, (buffer - buffer // _INDEX_DIVISOR - for_batches) // per_row)

    def _choose_mixing(self, rows: int) -> Mixing:
        fill_rows = min(self._schedule.least_fill_rows, max(1, rows // self._options.world_size))
        run_rows = max(1, fill_rows // _STRATA)
        remote = [reader.widest_row for reader in self._readers if not reader.split.is_local]
        if remote and (shortest := -(-_REMOTE_RUN_BYTES // max(remote))) > run_rows:
            run_rows = min(shortest, fill_rows)
            if self._schedule.fills > 1 and fill_rows // run_rows < _FEW_STRATA:
                _log.warning(
                    "remote storage is read in long runs, so with buffer=%s a batch mixes only %d of them; "
                    "a larger buffer mixes better",
                    *(format_size(self._options.buffer), fill_rows // run_rows),
                )
        strata = fill_rows // run_rows
        group_shards = min(_GROUP_SHARDS, strata // _RUNS_PER_RECEIPT, self._readers[0].indexes_kept)
        return Mixing(run_rows, strata, max(1, group_shards))

    def __iter__(self) -> Generator[tuple[list[Decoded], IntArray], None, None]:
        """Each hook's rows, and their numbers."""
        stop = threading.Event()
        drawn = self._draw(_prefetched(self._fill(stop)))
        if self._options.batch_size * self._stored_bytes >= _PREFETCH_BYTES:
            drawn = _prefetched(drawn)
        try:
            with reporting_out_of_memory("these batches", "Lower buffer or batch_size."):
                for arrays, rows in drawn:
                    yield [d.to_tensor(a) for d, a in zip(self._decoders, arrays, strict=True)], rows
        finally:
            stop.set()

    def _fill(self, stop: threading.Event) -> Iterator[_FilledBuffer]:
        options, size = self._options, self._schedule.most_fill_rows
        halves = itertools.cycle({r.split: r.allocate(size) for r in self._readers} for _ in range(2))
        fills = self._schedule.fills_from(options.start, options.epochs)
        for epoch, of_epoch in itertools.groupby(fills, key=lambda fill: fill.epoch):
            order = self._mixing and EpochOrder(self._shard_starts, self._mixing, options.seed, epoch)
            for fill, half in zip(of_epoch, halves, strict=False):
                rows = order.rows(fill.start, fill.stop) if order else np.arange(fill.start, fill.stop)
                if options.skip_special:
                    rows = self._readers[0].stored_rows(rows)
                for reader in self._readers:
                    reader.read(rows, half[reader.split], stop)
                if stop.is_set():
                    return
                draws = np.arange(len(rows))
                if order:
                    np.random.default_rng([3, fill.start, epoch, options.seed]).shuffle(draws)
                yield _FilledBuffer(fill, rows, half, draws)

    def _draw(
        self, fills: Iterator[_FilledBuffer]
    ) -> Iterator[tuple[list[Sequence[NDArray[Any]]], IntArray]]:
        size = min(self._options.batch_size, self._schedule.rows)
        sources = [
            [(d.hook.split, member.name, BufferPool(size, member.row_bytes)) for member in d.record.layout]
            for d in self._decoders
        ]
        for fill, rows, encoded, draws in fills:
            for batch in fill.batches:
                start, stop = (self._schedule.start_of(n) - fill.start for n in (batch, batch + 1))
                which = draws[start:stop]
                arrays = [
                    decoder.unpack([pool.take(encoded[split][name], which) for split, name, pool in members])
                    for decoder, members in zip(self._decoders, sources, strict=True)
                ]
                yield arrays, rows[which]


def _readers(decoders: Sequence[RowDecoder], options: BatchOptions) -> list[RowReader]:
    """One for each output. The first one's shards decide the order, and the others follow by row number."""
    first = decoders[0].hook
    by_split: dict[StoredSplit, list[str]] = {}
    for split, name in (decoder.hook for decoder in decoders):
        if split.rows(name) != first.split.rows(first.name):
            raise unaligned(first.name, name)
        if split.rows(name, options.skip_special) != first.split.rows(first.name, options.skip_special):
            raise DistcapError(
                f"{first.split.name} and {split.name} differ in which tokens are special, so skip_special "
                "would not keep their rows aligned. Leave it out."
            )
        by_split.setdefault(split, []).append(name)
    memory = options.buffer // _INDEX_DIVISOR // len(by_split)
    return [RowReader(split, names, memory) for split, names in by_split.items()]


def _prefetched(items: Iterator[T]) -> Iterator[T]:
    """Exactly one item ahead. No thread waits for the caller, so an abandoned iterator leaves none behind."""
    fetch = partial(next, items, None)
    coming = in_background(fetch)
    while (item := coming.result()) is not None:
        coming = in_background(fetch)
        yield item


class BufferPool:
    """Reuses the memory of batches, of at most `rows` rows each, that the caller has released.

    Left to malloc, each large batch is mapped and zeroed anew, and freed ones pile up in the threads' arenas.
    """

    def __init__(self, rows: int, row_bytes: int) -> None:
        self._bytes = rows * row_bytes
        self._spare: list[memoryview] = []

    def take(self, source: NDArray[Any], which: NDArray[np.int64]) -> NDArray[Any]:
        """`source[which]`, in memory that is the caller's for as long as any view or tensor of it lives."""
        memory = self._spare.pop() if self._spare else np.empty(self._bytes, np.uint8).data
        # Views of an array that was made from a buffer keep that very array alive.
        owner = np.frombuffer(memory, source.dtype, len(which) * source.shape[1])
        weakref.finalize(owner, _give_back, weakref.ref(self), memory).atexit = False
        # Any mode but the default writes straight to `out`.
        return source.take(which, axis=0, out=owner.reshape(len(which), -1), mode="clip")


def _give_back(reference: weakref.ref[BufferPool], memory: memoryview) -> None:
    if (pool := reference()) and len(pool._spare) < _SPARE_BUFFERS:
        pool._spare.append(memory)
