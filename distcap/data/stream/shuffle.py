"""Interleaves a lane's pieces and shuffles their documents in windows, from any place in the lane."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from distcap.data.formats.reader import START, PieceReader, RawRecord, ReadPosition
from distcap.data.formats.registry import open_piece
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import RECORD_BYTES, Document, DropReason, LaneEntry, RecordParser
from distcap.data.stream.state import LanePosition
from distcap.format.plan.data_plan import DataPlan
from distcap.hashing import hashes
from distcap.job.schema import Job

INTERLEAVE = 16


class _OpenPiece(NamedTuple):
    piece: int
    reader: PieceReader
    records: Iterator[RawRecord]


class LaneShuffler:
    def __init__(self, job: Job, plan: DataPlan, lane: int, files: SourceFiles) -> None:
        self._files, self._pieces, self._window_bytes = files, plan.lanes[lane].pieces, plan.window
        self._parser = RecordParser(job, plan.kind, plan.column, plan.tokens)
        self._key = (job.seed, lane) if job.data.shuffle else None
        self._slots = INTERLEAVE if job.data.shuffle else 1

    def entries(self, start: LanePosition) -> Generator[LaneEntry, None, None]:
        if start.at_end:
            return
        (number, self._next, positions), first = start.window, start.entry
        self._active: list[_OpenPiece] = []
        try:
            self._active += [self._open(index, position) for index, *position in positions]
            while not self._is_exhausted():
                positions = [[slot.piece, *slot.reader.position()] for slot in self._active]
                window = [number, self._next, positions]
                items = self._shuffled(self._read(), number)
                last = len(items) - 1 if self._is_exhausted() else None
                for index in range(first, len(items)):
                    yield LaneEntry(window, index, index == last, items[index])
                number, first, items = number + 1, 0, []
        finally:
            for slot in self._active:
                slot.reader.file.close()

    def _open(self, index: int, position: ReadPosition) -> _OpenPiece:
        reader = open_piece(self._files, self._pieces[index], self._parser.options, position)
        return _OpenPiece(index, reader, reader.records())

    def _is_exhausted(self) -> bool:
        return not self._active and self._next == len(self._pieces)

    def _read(self) -> list[Document | DropReason]:
        items: list[Document | DropReason] = []
        filled, quota = 0, self._window_bytes // self._slots
        while filled < self._window_bytes and not self._is_exhausted():
            while len(self._active) < self._slots and self._next < len(self._pieces):
                self._active.append(self._open(self._next, START))
                self._next += 1
            largest = max(slot.reader.piece.size for slot in self._active)
            for slot in list(self._active):
                # Large pieces advance in step, so that any first part of the lane is a fair sample of them.
                size = slot.reader.piece.size
                filled += self._take(slot, quota * size // largest if size > quota else quota, items)
        return items

    def _take(self, slot: _OpenPiece, limit: int, items: list[Document | DropReason]) -> int:
        parse, reader, taken = self._parser.parse, slot.reader, 0
        for fields, size in slot.records:
            item = parse(fields, size, reader)
            items.append(item)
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
