"""Reads Parquet and Arrow files, on the calling thread alone: pyarrow's own threads can hang at exit."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcap.data.formats.columns import holds_the_document, wanted_columns
from distcap.data.formats.reader import PieceReader, RawRecord
from distcap.format.plan.data_plan import Piece

_BATCH_BYTES = 256_000
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _holds_lists_of_numbers(kind: Any) -> bool:
    leaf = kind
    while isinstance(leaf, _LISTS):
        leaf = leaf.value_type
    is_number = pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf)
    return leaf is not kind and bool(is_number)


def _arrays(column: Any) -> list[Any] | None:
    """Each cell as an array, or as nested lists of arrays; None if a null is among them."""
    if column.null_count:
        return None
    if not isinstance(column.type, _LISTS):
        return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    values = _arrays(column.flatten())
    ends = np.cumsum(column.value_lengths().to_numpy()).tolist()
    return None if values is None else [values[start:end] for start, end in itertools.pairwise([0, *ends])]


def _cells(column: Any) -> list[Any]:
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if _holds_lists_of_numbers(column.type):
        if (arrays := _arrays(column)) is not None:
            return arrays
        if len(column) > 1:
            return [cell for row in range(len(column)) for cell in _cells(column[row : row + 1])]
    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:
        return list(column.cast(pa.large_binary()).to_pylist())


def _restorer(kind: Any, drops_nulls: bool, in_list: bool = False) -> Callable[[Any], Any] | None:
    """What turns a cell of this type back into the JSON that it was made of; None if it is that already."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json
    if isinstance(kind, pa.MapType) and drops_nulls:
        inner = _restorer(kind.item_type, drops_nulls, in_list) or _unchanged
        return lambda cell: None if cell is None else {key: inner(value) for key, value in cell}
    if isinstance(kind, _LISTS) and (item := _restorer(kind.value_type, drops_nulls, in_list=True)):
        return lambda cell: cell and list(map(item, cell))
    if not isinstance(kind, pa.StructType):
        return None
    fields = {field.name: _restorer(field.type, drops_nulls, in_list) for field in kind}
    # A struct has the keys of all the objects that it was made of: each tool call, every other's arguments.
    keeps_nulls = not (drops_nulls and in_list)
    if keeps_nulls and not any(fields.values()):
        return None
    return lambda cell: (
        cell
        and {
            key: (fields[key] or _unchanged)(value)
            for key, value in cell.items()
            if keeps_nulls or value is not None
        }
    )


def _unchanged(cell: Any) -> Any:
    return cell


def _from_json(cell: Any) -> Any:
    try:
        return cell and json.loads(cell)
    except (ValueError, RecursionError):
        return cell


class _TableReader(PieceReader):
    def _column(self, name: str, column: Any) -> list[Any]:
        options = self.options
        restore = None if options.verbatim else _restorer(column.type, holds_the_document(name, options))
        return list(map(restore, _cells(column))) if restore else _cells(column)

    def _rows_after(self, batch: Any, start: int) -> Iterator[RawRecord]:
        """Those rows of a batch, whose first is row `start`, that have not been read yet."""
        if start + batch.num_rows <= self.row:
            return
        names = batch.schema.names
        size = batch.nbytes // batch.num_rows
        for cells in zip(*map(self._column, names, batch.slice(self.row - start).columns), strict=True):
            self.row += 1
            yield dict(zip(names, cells, strict=True)), size

    @contextlib.contextmanager
    def _reporting_damage(self, what: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise self.file.damaged(what, error) from None


class ParquetReader(_TableReader):
    def _open(self) -> Any:
        footer = self.file.cache.get("footer")
        file = pq.ParquetFile(self.file.open(), metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self.file.cache["footer"] = file.metadata
        return file

    def records(self) -> Iterator[RawRecord]:
        with self._reporting_damage("Parquet file"):
            file = self._open()
            columns = wanted_columns(file.schema_arrow.names, self.options, self.file.location)
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
            indices = range(len(groups))[self.piece.start : self.piece.end]
            self._rows = range(starts[indices.start], starts[indices.stop])
            self.row = max(self.row, self._rows.start)
            for index in indices:
                start, group = starts[index], groups[index]
                if start + group.num_rows <= self.row:
                    continue
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
                for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                    yield from self._rows_after(batch, start)
                    start += batch.num_rows

    def split(self, size: int) -> list[Piece]:
        with self._reporting_damage("Parquet file"):
            metadata = self._open().metadata
        rows = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        return [
            piece._replace(size=self.piece.size * sum(rows[piece.start : piece.end]) // max(1, sum(rows)))
            for piece in self._even_pieces(len(rows), size)
        ]


class ArrowReader(_TableReader):
    """Reads the stream layout that `save_to_disk` writes, and the file layout."""

    _progress = 0.0

    def records(self) -> Iterator[RawRecord]:
        source = self.file.open()
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with self._reporting_damage("Arrow file"):
            if self.file.read(0, 6) == b"ARROW1":
                file = pa.ipc.open_file(source, options=options)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                file = batches = pa.ipc.open_stream(source, options=options)
            columns = wanted_columns(file.schema.names, self.options, self.file.location)
            start = 0
            for batch in batches:
                self._progress = source.tell() / self.piece.size / max(1, start + batch.num_rows)
                for offset in range(0, batch.num_rows, _BATCH_ROWS):
                    yield from self._rows_after(
                        batch.select(columns).slice(offset, _BATCH_ROWS), start + offset
                    )
                start += batch.num_rows

    def progress(self) -> float:
        return self.row * self._progress
