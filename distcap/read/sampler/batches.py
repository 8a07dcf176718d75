"""Serves batches: one half of the buffer fills in the background while they are drawn from the other."""

import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.job.quantities import format_size
from distcap.read.arguments import reporting_out_of_memory
from distcap.read.decoding import Decoded, RowDecoder, row_norms
from distcap.read.hooks import StoredHook, require_aligned
from distcap.read.joined import JoinedReader, JoinedSplit
from distcap.read.rows import NO_SKIP, MemberArrays, Skip
from distcap.read.sampler.order import EpochOrder, Mixing
from distcap.read.sampler.pool import BufferPool
from distcap.read.sampler.schedule import Fill, Schedule
from distcap.read.split import IntArray
from distcap.storage.background import prefetched

_log = logging.getLogger(__name__)

STRATA = 1280  # A batch of 4,096 rows drawn from this many runs meets over 1,200 of them.
_FEW_STRATA = 256
_REMOTE_RUN_BYTES = 600_000  # Cut at the ends of sequences, such runs still average over 256 kB a request.
_LONG_RUN_BYTES = 4_000_000  # A request costs as much time as about a megabyte does.
_GROUP_SHARDS = 256
_RUNS_PER_RECEIPT = 4
_INDEX_DIVISOR = 16  # 1/16 of the buffer is for the shards' indexes.
_BATCHES_ALIVE = 3  # The caller's last, the one being handed over, and the one being drawn.
_BOOKKEEPING_BYTES = 96  # For each row of a fill: its number, its shuffled index, and temporaries.
_MAX_FILL_ROWS = 2**22
_PREFETCH_BYTES = 1_000_000  # A smaller batch is drawn in less time than a thread takes to start.
_SCAN_BUFFER = 256_000_000
_SCAN_BATCH_BYTES = 8_000_000
_NORM_BYTES = 2_000_000


@dataclass(frozen=True)
class RowFilter:
    skip: Skip = NO_SKIP
    norm_limits: Mapping[StoredHook, float] = field(default_factory=dict)
    """A row above its limit in any hook is left out. Which those are shows only as they are read."""

    @property
    def has_stored_statistics(self) -> bool:
        return not (self.skip.first or self.norm_limits)


@dataclass(frozen=True)
class BatchOptions:
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    epochs: int | None = 1
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1
    start: int = 0
    buffer: int = _SCAN_BUFFER
    max_rows: int | None = None
    """Ends an epoch early, which makes it a sample."""

    def check_for_max_norm(self) -> None:
        unknown = "the rows that it leaves out are known only once they are read"
        if self.start:
            raise DistcapError(
                f"max_norm cannot go with start, since {unknown}",
                remedy="Resume with another seed and no start, or use skip_first in place of max_norm.",
            )
        if self.world_size > 1 and self.epochs is not None:
            raise DistcapError(
                f"max_norm cannot give {self.world_size} ranks equally many batches, since {unknown}",
                remedy="Set epochs=None and count the steps yourself, or use skip_first instead of max_norm.",
            )


class _FilledBuffer(NamedTuple):
    fill: Fill
    rows: IntArray
    encoded: dict[JoinedSplit, MemberArrays]
    draws: IntArray
    """Indices into `rows`, in the order in which they are served."""


class EncodedBatch(NamedTuple):
    members: list[Sequence[NDArray[Any]]]
    """Of each hook."""
    rows: IntArray


class BatchSampler:
    """Validates its options on construction, and reads no rows until it is iterated."""

    def __init__(
        self,
        decoders: Mapping[StoredHook, RowDecoder],
        kept: RowFilter,
        options: BatchOptions,
        stacked: int = 0,
    ) -> None:
        """`stacked` is the bytes of each row that the caller copies once more."""
        self._decoders, self._kept, self._options, self._stacked = decoders, kept, options, stacked
        self._readers = _readers(list(decoders), kept.skip, options.buffer // _INDEX_DIVISOR)
        lead = self._readers[0]
        self._shard_starts = lead.kept_starts()
        rows = int(self._shard_starts[-1])
        if not rows:
            kind = "content rows" if kept.skip.special else "rows"
            past = f" after skip_first={kept.skip.first:,}" if kept.skip.first else ""
            raise DistcapError(
                f"the {lead.split.split} split of {lead.split.name} has no {kind} to read{past}."
            )
        rows = min(rows, options.max_rows or rows)
        self._stored_bytes = sum(reader.row_bytes for reader in self._readers)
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
        decoded = self._stacked + sum(decoder.decoded_row_bytes for decoder in self._decoders.values())
        batches = _BATCHES_ALIVE + 2 * bool(self._kept.norm_limits)  # The pieces that are being joined.
        for_batches = batches * batch_rows * (self._stored_bytes + decoded)
        per_row = 2 * self._stored_bytes + _BOOKKEEPING_BYTES
        least = (for_batches + batch_rows * per_row) * _INDEX_DIVISOR // (_INDEX_DIVISOR - 1)
        if buffer < least:
            _log.warning(
                "buffer=%s is too small for batches of %s rows, so about %s are used",
                *(format_size(buffer), f"{batch_rows:,}", format_size(least)),
            )
        return min(_MAX_FILL_ROWS, (buffer - buffer // _INDEX_DIVISOR - for_batches) // per_row)

    def _choose_mixing(self, rows: int) -> Mixing:
        options, lead = self._options, self._readers[0]
        fill_rows = min(self._schedule.least_fill_rows, max(1, rows // options.world_size))
        # A sample needs to be spread as a whole, however many fills it takes.
        run_rows = max(1, (rows if options.max_rows else fill_rows) // STRATA)
        parts = [part for reader in self._readers for part in reader.parts]
        if widest := max((part.widest_row for part in parts if not part.split.is_local), default=0):
            run_rows = max(run_rows, -(-_REMOTE_RUN_BYTES // widest))
            sequences = fill_rows * lead.split.sequences // int(self._shard_starts[-1])
            if sequences >= STRATA:  # Then longer runs leave a batch as many sequences to draw on.
                run_rows = max(run_rows, min(_LONG_RUN_BYTES // widest, fill_rows // _FEW_STRATA))
            if self._schedule.fills > 1 and fill_rows // run_rows < _FEW_STRATA and not options.max_rows:
                _log.warning(
                    "remote storage is read in long runs, so with buffer=%s a batch mixes only %d of them; "
                    "a larger buffer mixes better",
                    *(format_size(options.buffer), max(1, fill_rows // run_rows)),
                )
        run_rows = min(run_rows, fill_rows)
        strata = (rows if options.max_rows else fill_rows) // run_rows
        indexes_kept = sum(part.indexes_kept for part in lead.parts)
        return Mixing(run_rows, strata, max(1, min(_GROUP_SHARDS, strata // _RUNS_PER_RECEIPT, indexes_kept)))

    def __iter__(self) -> Generator[tuple[list[Decoded], IntArray], None, None]:
        """Each hook's rows, and their numbers."""
        for members, rows in self.encoded(unpack=True):
            yield (
                [d.to_tensor(arrays) for d, arrays in zip(self._decoders.values(), members, strict=True)],
                rows,
            )

    def encoded(self, unpack: bool = False) -> Generator[EncodedBatch, None, None]:
        """The batches as they are stored, or as far decoded as a background thread can."""
        stop = threading.Event()
        fills = prefetched(self._fill(stop))
        drawn = self._draw_what_is_left(fills) if self._kept.norm_limits else self._draw(fills)
        if unpack:
            drawn = map(self._unpacked, drawn)
        if self._options.batch_size * self._stored_bytes >= _PREFETCH_BYTES:
            drawn = prefetched(drawn)
        try:
            with reporting_out_of_memory("these batches", "Lower buffer or batch_size."):
                yield from drawn
        finally:
            stop.set()

    def _unpacked(self, batch: EncodedBatch) -> EncodedBatch:
        pairs = zip(self._decoders.values(), batch.members, strict=True)
        return EncodedBatch([decoder.unpack(members) for decoder, members in pairs], batch.rows)

    def _fill(self, stop: threading.Event) -> Iterator[_FilledBuffer]:
        options, size = self._options, self._schedule.most_fill_rows
        halves = itertools.cycle({r.split: r.allocate(size) for r in self._readers} for _ in range(2))
        fills = self._schedule.fills_from(options.start, options.epochs)
        for epoch, of_epoch in itertools.groupby(fills, key=lambda fill: fill.epoch):
            order = self._mixing and EpochOrder(self._shard_starts, self._mixing, options.seed, epoch)
            for fill, half in zip(of_epoch, halves, strict=False):
                rows = order.rows(fill.start, fill.stop) if order else np.arange(fill.start, fill.stop)
                if self._kept.skip != NO_SKIP:
                    rows = self._readers[0].stored_rows(rows)
                for reader in self._readers:
                    reader.read(rows, half[reader.split], stop)
                if stop.is_set():
                    return
                draws = self._within_limits(half, len(rows))
                if order:
                    np.random.default_rng([3, fill.start, epoch, options.seed]).shuffle(draws)
                yield _FilledBuffer(fill, rows, half, draws)

    def _within_limits(self, encoded: Mapping[JoinedSplit, MemberArrays], count: int) -> IntArray:
        within = np.ones(count, bool)
        for hook, limit in self._kept.norm_limits.items():
            step = max(1, _NORM_BYTES // hook.record.row_bytes)
            for first in range(0, count, step):
                chunk = slice(first, min(first + step, count))
                members = [encoded[hook.split][name][chunk] for name in hook.record.members]
                within[chunk] &= row_norms(hook.record, members) <= limit
        return np.flatnonzero(within)

    def _taker(self) -> Callable[[_FilledBuffer, IntArray], EncodedBatch]:
        size = min(self._options.batch_size, self._schedule.rows)
        sources = [
            [(hook.split, member.name, BufferPool(size, member.row_bytes)) for member in hook.record.layout]
            for hook in self._decoders
        ]
        return lambda filled, which: EncodedBatch(
            [[pool.take(filled.encoded[split][name], which) for split, name, pool in s] for s in sources],
            filled.rows[which],
        )

    def _draw(self, fills: Iterator[_FilledBuffer]) -> Iterator[EncodedBatch]:
        take = self._taker()
        for filled in fills:
            for batch in filled.fill.batches:
                start, stop = (self._schedule.start_of(n) - filled.fill.start for n in (batch, batch + 1))
                yield take(filled, filled.draws[start:stop])

    def _draw_what_is_left(self, fills: Iterator[_FilledBuffer]) -> Iterator[EncodedBatch]:
        """Fills that lost rows no longer end with a batch, so what remains of one begins the next batch."""
        take, size, drop_last = self._taker(), self._options.batch_size, self._options.drop_last
        pieces: list[EncodedBatch] = []
        served = 0
        for filled in fills:
            draws = filled.draws
            while len(draws):
                wanted = size - sum(len(piece.rows) for piece in pieces)
                pieces.append(take(filled, draws[:wanted]))
                if len(draws) >= wanted:
                    yield _joined(pieces)
                    pieces, served = [], served + 1
                draws = draws[wanted:]
            if filled.fill.batches.stop == self._schedule.batches:
                if pieces and not drop_last:
                    yield _joined(pieces)
                elif not served:
                    raise DistcapError(
                        f"the rows that max_norm leaves cannot fill a batch of {size:,}",
                        remedy="Raise max_norm, or lower batch_size.",
                    )
                pieces, served = [], 0


def scan(
    decoders: Mapping[StoredHook, RowDecoder], kept: RowFilter, max_rows: int | None = None
) -> BatchSampler:
    """All rows in order, or a sample from all over the split that is the same each time, on every rank."""
    row_bytes = sum(hook.record.row_bytes + decoder.decoded_row_bytes for hook, decoder in decoders.items())
    is_sample = max_rows is not None and max_rows < next(iter(decoders)).rows(kept.skip.special)
    options = BatchOptions(
        max(1, _SCAN_BATCH_BYTES // row_bytes), shuffle=is_sample, max_rows=max_rows if is_sample else None
    )
    return BatchSampler(decoders, kept, options)


def _readers(hooks: Sequence[StoredHook], skip: Skip, memory: int) -> list[JoinedReader]:
    """One for each output. The first one's shards decide the order, and the others follow by row number."""
    require_aligned(hooks, skip.special)
    by_split: dict[JoinedSplit, list[str]] = {}
    for split, name in hooks:
        by_split.setdefault(split, []).append(name)
    return [
        JoinedReader(split, names, NO_SKIP if number else skip, memory // len(by_split))
        for number, (split, names) in enumerate(by_split.items())
    ]


def _joined(pieces: Sequence[EncodedBatch]) -> EncodedBatch:
    if len(pieces) == 1:
        return pieces[0]
    by_hook = zip(*(piece.members for piece in pieces), strict=True)
    return EncodedBatch(
        [[np.concatenate(arrays) for arrays in zip(*members, strict=True)] for members in by_hook],
        np.concatenate([piece.rows for piece in pieces]),
    )
