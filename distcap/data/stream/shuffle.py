"""Interleaves a lane's pieces and shuffles their documents in windows, from any place in the lane."""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from distcap.data.formats.reader import START, PieceReader, RawRecord, ReadPosition
from distcap.data.formats.registry import open_piece
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RECORD_BYTES, Document, DropReason, LaneEntry, RecordParser
from distcap.data.stream.state import LanePosition, WindowStart
from distcap.format.plan.data_plan import DataPlan
from distcap.hashing import hashes
from distcap.job.schema import Job

INTERLEAVE = 16

_SMALL_WINDOW = 10_000_000
_Keep = Callable[[Document | DropReason], None]


class _OpenPiece(NamedTuple):
    piece: int
    reader: PieceReader
    records: Iterator[RawRecord]


class _Window(NamedTuple):
    start: WindowStart
    items: list[Document | DropReason]
    is_last: bool
    bytes: int


class LaneShuffler:
    """It keeps its window and its open pieces, so that going on where it stopped reads nothing twice."""

    def __init__(self, job: Job, plan: DataPlan, lane: int, files: SourceFiles) -> None:
        self._files, self._pieces, self._window_bytes = files, plan.lanes[lane].pieces, plan.window
        self._parser = RecordParser(job, plan.kind, plan.column, plan.tokens)
        self._key = (job.seed, lane) if job.data.shuffle else None
        self._slots = INTERLEAVE if job.data.shuffle else 1
        self._grows = plan.shuffle == "growing_windows"
        self._active: list[_OpenPiece] = []
        self._held: dict[int, _Window] = {}

    @property
    def held_bytes(self) -> int:
        return sum(window.bytes for window in self._held.values())

    def entries(self, start: LanePosition) -> Generator[LaneEntry, None, None]:
        if start.at_end:
            return
        number, first = start.window[0], start.entry
        if number not in self._held:
            self._seek(start.window)
        while window := self._held.get(number) or self._next_window(number):
            last = len(window.items) - 1 if window.is_last else None
            for index in range(first, len(window.items)):
                yield LaneEntry(window.start, index, index == last, window.items[index])
            number, first, window = number + 1, 0, None

    def fits_one_window(self) -> bool:
        """Reads up to a window, and holds none of it."""
        self._seek(LanePosition().window)
        self._read(self._window_bytes, lambda item: None)
        return self._is_exhausted()

    def close(self) -> None:
        for slot in self._active:
            slot.reader.file.close()
        self._active, self._held = [], {}

    def _seek(self, start: WindowStart) -> None:
        self.close()
        _, self._next, positions = start
        for index, *position in positions:
            self._active.append(self._open(index, position))

    def _next_window(self, number: int) -> _Window | None:
        if self._is_exhausted():
            return None
        # Tokenising reads ahead, so the place to go on from may lie in the window before.
        held, self._held = self._held, {}
        held = {n: window for n, window in held.items() if n == number - 1 and window.bytes < _SMALL_WINDOW}
        start = [number, self._next, [[slot.piece, *slot.reader.position()] for slot in self._active]]
        items: list[Document | DropReason] = []
        filled = self._read(self._size(number), items.append)
        self._held = held | {
            number: _Window(start, self._shuffled(items, number), self._is_exhausted(), filled)
        }
        return self._held[number]

    def _size(self, number: int) -> int:
        """Growing windows begin with one turn of each open piece, so that a small budget reads little."""
        if not self._grows:
            return self._window_bytes
        first = self._window_bytes // INTERLEAVE * len(self._pieces)
        return min(self._window_bytes, first << min(max(0, number - 1), INTERLEAVE))

    def _open(self, index: int, position: ReadPosition) -> _OpenPiece:
        reader = open_piece(self._files, self._pieces[index], self._parser.options, position)
        return _OpenPiece(index, reader, reader.records())

    def _is_exhausted(self) -> bool:
        return not self._active and self._next == len(self._pieces)

    def _read(self, limit: int, keep: _Keep) -> int:
        filled, quota = 0, self._window_bytes // self._slots
        while filled < limit and not self._is_exhausted():
            while len(self._active) < self._slots and self._next < len(self._pieces):
                self._active.append(self._open(self._next, START))
                self._next += 1
            largest = max(slot.reader.piece.size for slot in self._active)
            for slot in list(self._active):
                # Large pieces advance in step, so that any first part of the lane is a fair sample of them.
                size = slot.reader.piece.size
                filled += self._take(slot, quota * size // largest if size > quota else quota, keep)
        return filled

    def _take(self, slot: _OpenPiece, limit: int, keep: _Keep) -> int:
        parse, reader, taken = self._parser.parse, slot.reader, 0
        for fields, size in slot.records:
            item = parse(fields, size, reader)
            keep(item)
            # A table's reader knows only the mean size of a batch's rows, which is no bound on one of them.
            taken += max(size, 0 if isinstance(item, str) else item.size) + RECORD_BYTES
            if taken >= limit:
                return taken
        reader.file.close()
        self._active.remove(slot)
        return taken + RECORD_BYTES

    def _shuffled(self, items: list[Document | DropReason], number: int) -> list[Document | DropReason]:
        if self._key is None:
            return items
        # Dropped records draw from a stream of their own, so that a blank row moves no document.
        dropped = np.fromiter((isinstance(item, str) for item in items), bool, len(items))
        keys = np.empty(len(items), np.uint64)
        keys[dropped] = hashes(int(dropped.sum()), *self._key, number, "dropped")
        keys[~dropped] = hashes(int((~dropped).sum()), *self._key, number)
        return [items[index] for index in np.argsort(keys, kind="stable").tolist()]
