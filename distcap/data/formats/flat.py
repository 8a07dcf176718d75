"""Reads a flat file of token ids. It marks no documents, so each record is what fills one sequence."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcap.data.formats.arrays import npy_header
from distcap.data.formats.blocks import is_compressed
from distcap.data.formats.reader import PieceReader, RawRecord
from distcap.data.formats.text.lines import LFS_POINTER
from distcap.data.sources.files import RangeFile
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Piece

_BATCH_BYTES = 1 << 18
_FIRST_BYTES = 1 << 12
# llm.c's shards start with 256 int32s, of which the first says how wide the ids are.
_HEADER_BYTES = 1024
_HEADER_MAGIC = {20240520: "uint16", 20240801: "uint32"}


def ids_in(file: RangeFile) -> tuple[np.dtype[Any], int, int]:
    """The ids' type, the byte of the first, and their count."""
    head = file.read(0, _FIRST_BYTES)
    if head.startswith(b"\x93NUMPY"):
        shape, _, dtype, start = npy_header(file)
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DistcapError(
                f"{file.location} holds {dtype} of shape {list(shape)}, not a flat list of token ids",
                remedy="Leave data.format out, and set data.kind=arrays if they are not ids.",
            )
        return dtype, start, shape[0]
    if head.startswith(LFS_POINTER):
        raise file.damaged("file of token ids", "it is a Git LFS pointer")
    if is_compressed(head):
        raise DistcapError(f"{file.location} is compressed", key="data.format", remedy="Decompress it.")
    dtype = np.dtype(file.format).newbyteorder("<")
    stated = _HEADER_MAGIC.get(int.from_bytes(head[:4], "little"))
    start = _HEADER_BYTES if stated else 0
    if file.size < start or (file.size - start) % dtype.itemsize:
        raise file.damaged(f"file of {file.format} ids", f"it has {file.size:,} bytes")
    actual = stated or ("uint32" if _has_upper_halves(head) else file.format)
    if actual != file.format:
        raise DistcapError(f"{file.location} holds {actual} ids", key="data.format", remedy=f"Set {actual}.")
    return dtype, start, (file.size - start) // dtype.itemsize


def _has_upper_halves(head: bytes) -> bool:
    """Read as uint16, 32-bit ids would pass for valid ones, with a 0 or another tiny id after each."""
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    return len(halves) >= 16 and bool(halves[1::2].max() < 4 and halves[::2].max() >= 16)


class FlatIdsReader(PieceReader):
    def records(self) -> Iterator[RawRecord]:
        dtype, offset, count = ids_in(self.file)
        length = self.options.sequence_ids
        column = self.options.needed[0] if self.options.needed else "input_ids"
        self._rows = range(math.ceil(count / length))[self.piece.start : self.piece.end]
        self.row = max(self.row, self._rows.start)
        step = 1 + _BATCH_BYTES // (length * dtype.itemsize)
        for first in range(self.row, self._rows.stop, step):
            rows = first, min(first + step, self._rows.stop)
            start, end = (offset + min(row * length, count) * dtype.itemsize for row in rows)
            ids = np.frombuffer(self.file.read(start, end), dtype)
            for at in range(0, len(ids), length):
                self.row += 1
                yield {column: ids[at : at + length]}, ids[at : at + length].nbytes

    def split(self, size: int) -> list[Piece]:
        return self._even_pieces(math.ceil(ids_in(self.file)[2] / self.options.sequence_ids), size)
