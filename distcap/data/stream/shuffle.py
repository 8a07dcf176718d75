"""Interleaves a lane's pieces and shuffles their documents in windows, from any place in the lane."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distcap.data.formats.reader import START, PieceReader, RawRecord, ReadPosition
from distcap.data.formats.registry import open_piece
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import Document, Reason, Sieve
from distcap.hashing import hashes
from distcap.store.data_plan import Piece

INTERLEAVE = 16
RECORD_BYTES = 200
"""What a record weighs beyond its own bytes, so that a window of tiny ones is bounded too."""

Window = Sequence[Any]
"""`[number, next piece, [[piece, *mark], ...]]`: what is needed to read a window again."""

FIRST_WINDOW: Window = (0, 0, ())


class Entry(NamedTuple):
    """A document or a dropped record, and its place in the lane."""

    window: Window
    place: int
    is_last: bool
    item: Document | Reason


class _Active(NamedTuple):
    piece: int
    reader: PieceReader
    records: Iterator[RawRecord]


class Windows:
    def __init__(
        self,
        files: SourceFiles,
        pieces: Sequence[Piece],
        sieve: Sieve,
        size: int,
        key: tuple[int, int] | None,
    ) -> None:
        """`key` is the seed and the lane, or None to keep the source's order."""
        self._files = files
        self._pieces = pieces
        self._sieve = sieve
        self._size = size
        self._key = key
        self._slots = 1 if key is None else INTERLEAVE

    def entries(self, window: Window, place: int) -> Generator[Entry, None, None]:
        number, self._next, marks = window
        with contextlib.ExitStack() as stack:
            self._active: list[_Active] = []
            stack.callback(self._close)
            self._active += [self._open(index, mark) for index, *mark in marks]
            while not self._is_dry():
                window = [
                    number,
                    self._next,
                    [[slot.piece, *slot.reader.position()] for slot in self._active],
                ]
                items = self._shuffled(self._read(), number)
                last = len(items) - 1 if self._is_dry() else None
                for index in range(place, len(items)):
                    yield Entry(window, index, index == last, items[index])
                number, place, items = number + 1, 0, []

    def _open(self, index: int, mark: ReadPosition) -> _Active:
        reader = open_piece(self._files, self._pieces[index], self._sieve.options, mark)
        return _Active(index, reader, reader.records())

    def _close(self) -> None:
        for slot in self._active:
            slot.reader.file.close()

    def _is_dry(self) -> bool:
        return not self._active and self._next == len(self._pieces)

    def _read(self) -> list[Document | Reason]:
        items: list[Document | Reason] = []
        filled, full_turn = 0, self._size // self._slots
        while filled < self._size and not self._is_dry():
            while len(self._active) < self._slots and self._next < len(self._pieces):
                self._active.append(self._open(self._next, START))
                self._next += 1
            largest = max(slot.reader.piece.size for slot in self._active)
            for slot in list(self._active):
                # Large pieces advance in step, so that any first part of the lane is a fair sample of them.
                size = slot.reader.piece.size
                filled += self._take(
                    slot, full_turn * size // largest if size > full_turn else full_turn, items
                )
        return items

    def _take(self, slot: _Active, turn: int, items: list[Document | Reason]) -> int:
        sieve, reader, taken = self._sieve, slot.reader, 0
        for fields, size in slot.records:
            item = sieve(fields, size, reader)
            items.append(item)
            # A table's reader knows only the mean size of a batch's rows, which is no bound on one of them.
            taken += max(size, 0 if isinstance(item, str) else item.size) + RECORD_BYTES
            if taken >= turn:
                return taken
        reader.file.close()
        self._active.remove(slot)
        return taken + RECORD_BYTES

    def _shuffled(self, items: list[Document | Reason], number: int) -> list[Document | Reason]:
        if self._key is None:
            return items
        # Dropped records draw from a stream of their own, so that a blank row moves no document.
        dropped = np.fromiter((isinstance(item, str) for item in items), bool, len(items))
        keys = np.empty(len(items), np.uint64)
        keys[dropped] = hashes(int(dropped.sum()), *self._key, number, "dropped")
        keys[~dropped] = hashes(int((~dropped).sum()), *self._key, number)
        return [items[index] for index in np.argsort(keys, kind="stable").tolist()]
