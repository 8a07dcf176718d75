"""Reads .npy and HDF5 files, whose first axis counts records."""

import contextlib
import io
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcap.data.formats.columns import wanted_columns
from distcap.data.formats.reader import PieceReader, RawRecord
from distcap.data.sources.files import RangeFile
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.format.plan.data_plan import Piece
from distcap.format.tensor_headers import NpyHeader, read_npy_header

_BATCH_BYTES = 1_000_000
_BATCH_ROWS = 1024
_MAX_NPY_HEADER = 1 << 14


def _row_bytes(column: Any) -> int:
    return int(math.prod(column.shape[1:]) * column.dtype.itemsize)


class _ArrayReader(PieceReader):
    @abstractmethod
    def _columns(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        """By name, objects that have a shape and a dtype and can be sliced."""

    def records(self) -> Iterator[RawRecord]:
        with self._columns() as columns:
            count = self._count(columns)
            self._rows = range(count)[self.piece.start : self.piece.end]
            self.row = max(self.row, self._rows.start)
            size = sum(map(_row_bytes, columns.values()))
            step = min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, size))
            for start in range(self.row, self._rows.stop, step):
                rows = slice(start, min(start + step, self._rows.stop))
                for cells in zip(*(column[rows] for column in columns.values()), strict=True):
                    self.row += 1
                    yield dict(zip(columns, cells, strict=True)), size

    def _count(self, columns: dict[str, Any]) -> int:
        counts = {name: column.shape[0] for name, column in columns.items()}
        if self.options.needed and len(set(counts.values())) > 1:
            found = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
            raise DistcapError(f"{self.file.location}: its datasets differ in rows ({found}). Name others.")
        return int(min(counts.values(), default=0))

    def split(self, size: int) -> list[Piece]:
        with self._columns() as columns:
            return self._even_pieces(self._count(columns), size)


def npy_header(file: RangeFile) -> NpyHeader:
    """Refuses an array of objects, which would have to be unpickled."""
    head = io.BytesIO(file.read(0, _MAX_NPY_HEADER))
    try:
        header = read_npy_header(head)
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise DistcapError(f"{file.location} is not a .npy file ({error}). Save it with np.save.") from None
    if header.dtype.kind not in "biufc":
        raise DistcapError(f"{file.location} holds {header.dtype}, not numbers. Save an array of numbers.")
    if header.data_start + math.prod(header.shape) * header.dtype.itemsize > file.size:
        raise DistcapError(f"{file.location} is shorter than its header says. Save or download it again.")
    return header


class _NpyColumn:
    def __init__(self, file: RangeFile) -> None:
        self._file = file
        self.shape, is_fortran, self.dtype, self._start = npy_header(file)
        if not self.shape or (is_fortran and len(self.shape) > 1):
            raise DistcapError(
                f"{file.location} holds {'a Fortran-ordered array' if self.shape else 'one number'}, whose "
                "samples cannot be read one by one. Save np.ascontiguousarray(x), samples first."
            )

    def __getitem__(self, rows: slice) -> Any:
        start, end = (self._start + row * _row_bytes(self) for row in (rows.start, rows.stop))
        flat = np.frombuffer(self._file.read(start, end), self.dtype)
        return flat.reshape(rows.stop - rows.start, *self.shape[1:])


class NpyReader(_ArrayReader):
    @contextlib.contextmanager
    def _columns(self) -> Iterator[dict[str, Any]]:
        # Its one array has no name, so it answers to the one that a source's other files use.
        yield {self.options.needed[0] if self.options.needed else "array": _NpyColumn(self.file)}


class Hdf5Reader(_ArrayReader):
    """Each dataset is a column, named by its path."""

    @contextlib.contextmanager
    def _columns(self) -> Iterator[dict[str, Any]]:
        require_extra("hdf5", "Reading HDF5")
        import h5py

        datasets = {}

        def note(path: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and item.shape:
                datasets[path] = item

        # By name where it can be: HDF5 calls into a Python file object at exit, when Python is gone.
        is_local = self.file.read(0, 1) and "://" not in self.file.location
        try:
            with h5py.File(self.file.location if is_local else self.file.open(), "r") as hdf5:
                hdf5.visititems(note)
                datasets |= {
                    f"/{path}": item for path, item in datasets.items() if f"/{path}" in self.options.wanted
                }
                names = wanted_columns(list(datasets), self.options, self.file.location)
                yield {name: datasets[name] for name in names}
        except OSError as error:
            raise self.file.damaged("HDF5 file", error) from None
