"""Reads a JSON file that is one object: a wrapper such as `{"data": [...]}`, or a table that pandas saved."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from distcap.data.formats.blocks import join_blocks
from distcap.data.formats.columns import USUAL_NAMES, matching
from distcap.data.formats.reader import PLAIN_COLUMN, Fields, RawRecord, ReadOptions
from distcap.data.formats.text.json_values import JsonReader
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Layout, Piece
from distcap.job.quantities import counted

_WRAPPERS = ("data", "records", "rows", "items", "examples", "entries", "samples", "documents", "results")
_KEY = re.compile(r'(?:\xef\xbb\xbf)?\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
_RECORDS = re.compile(r'\[\s*(?=[{"\[])')
_FIRST_COLUMN = re.compile(rb'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_first_value = json.JSONDecoder(strict=False).raw_decode


class _Wrapper(NamedTuple):
    key: str
    start: int
    """The byte after its array's opening bracket."""


def _members(head: bytes) -> Iterator[tuple[str, int, Any]]:
    """The object's keys, each with the byte at which its value starts, and that value if the head has it."""
    text, at = head.decode("latin1"), 0
    while key := _KEY.match(text, at):
        name = key[1].encode("latin1").decode(errors="replace")
        try:
            value, at = _first_value(text, key.end())
        except (ValueError, RecursionError):
            yield name, key.end(), None
            return
        yield name, key.end(), value


def _find_wrapper(head: bytes) -> _Wrapper | None:
    text = head.decode("latin1")
    for key, at, _ in _members(head):
        if key.lower() in _WRAPPERS and (array := _RECORDS.match(text, at)):
            with contextlib.suppress(ValueError, RecursionError):
                first = _first_value(text, array.end())[0]
                if isinstance(first, dict) and any(
                    first.keys() >= message for message in ({"role", "content"}, {"from", "value"})
                ):
                    return None  # One conversation.
            return _Wrapper(key, at + 1)
    return None


def _has_the_column(names: Iterable[str], options: ReadOptions) -> bool:
    names = list(names)
    return any(matching(name, names) for name in options.needed or USUAL_NAMES)


def _table_rows(table: Fields, options: ReadOptions) -> Iterator[Fields] | None:
    """The rows of `{column: {index: cell}}`, `{index: {column: cell}}` or `{index: cell}`, if it is one."""
    parts = list(table.values())
    if parts and all(map(str.isdigit, table)):
        return (part if isinstance(part, dict) else {PLAIN_COLUMN: part} for part in parts)
    if not parts or not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return None
    if all(map(str.isdigit, parts[0])) or _has_the_column(table, options):
        return ({name: cells[index] for name, cells in table.items()} for index in parts[0])
    return iter(parts) if _has_the_column(parts[0], options) else None


class WrappedJsonReader(JsonReader):
    """Streams the array, so the file may have any size."""

    _names: list[str] | None = None

    def records(self) -> Iterator[RawRecord]:
        for record in super().records():
            yield self._with_names(*record) if self._names else record
        self._check_the_rest()

    def _layout(self) -> str:
        return "array"

    def _array_start(self) -> int:
        return self._wrapper.start

    def open(self) -> None:
        super().open()
        wrapper = _find_wrapper(self.head)
        assert wrapper is not None
        self._wrapper = wrapper
        # pandas' orient="split" lists the names once, and each row as an array.
        for key, at, value in _members(self.head):
            if key == "columns" and isinstance(value, list) and self._rows_are_arrays():
                self._names = list(map(str, _first_value(self.head[at:].decode(errors="replace"))[0]))

    def _rows_are_arrays(self) -> bool:
        return self.head[self._wrapper.start :].lstrip().startswith(b"[")

    def _with_names(self, fields: Fields | str, size: int) -> RawRecord:
        if isinstance(fields, str):
            return fields, size
        cells, names = fields.get(PLAIN_COLUMN), self._names or []
        if not isinstance(cells, list) or len(cells) != len(names):
            return f"not a row of {counted(len(names), 'cell')}", 0
        return dict(zip(names, cells, strict=True)), size

    def _check_the_rest(self) -> None:
        rest = JsonReader(self.file, self.piece, self.options, self.position())
        rest.open()
        tail = join_blocks(rest.blocks(), self.options.data.max_doc_bytes).rstrip(b"\x1a")
        try:
            others = json.loads('{"": 0' + tail.decode(errors="replace"), strict=False)
        except (ValueError, RecursionError):
            others = None
        if others is None or any(key.lower() in _WRAPPERS and others[key] for key in others):
            raise DistcapError(
                f"{self.file.location} is cut short, or has more records after those in "
                f"{self._wrapper.key!r}",
                remedy="Save them as JSONL, or as the file's top-level array.",
            )


class TableJsonReader(JsonReader):
    """A row's cells lie all over the file, so it is held whole."""

    def records(self) -> Iterator[RawRecord]:
        self.open()
        done, self.at, self.line = self.row, 0, 0
        raw = join_blocks(self.blocks(), self.options.data.max_doc_bytes + 1).rstrip(b"\x1a")
        table, size = self._record(self.decode(raw))
        assert not isinstance(table, str)
        rows = list(_table_rows(table, self.options) or ())
        self._rows = range(len(rows))
        for row in rows[done:]:
            self.row += 1
            yield row, size // len(rows)

    def progress(self) -> float:
        return self.row / max(1, len(self._rows))

    def split(self, size: int) -> list[Piece]:
        return [self.piece]


def object_layout(reader: JsonReader) -> Layout | None:
    """None where the file's values are its records, as when one object has the document's column itself."""
    reader.open()
    head, options = reader.head, reader.options
    keys = [key for key, _, _ in _members(head)]
    if not keys or reader.has_several_lines():
        return None
    roots = [name.partition(".")[0] for name in options.needed]
    is_a_record = _has_the_column(keys, options) or any(matching(root, keys) for root in roots)
    if _find_wrapper(head) and not is_a_record and options.data.kind != "arrays":
        return "wrapped"
    (table, _), *others = itertools.islice(reader.records(), 2)
    if table == options.too_large and _FIRST_COLUMN.match(head):
        raise DistcapError(
            f"{reader.file.location} is a table saved column by column, which has to be held whole, "
            f"and is {options.too_large}",
            remedy="Raise that key, or save it with to_json(orient='records', lines=True).",
        )
    if not others and not isinstance(table, str) and _table_rows(table, options) is not None:
        return "table"
    return None
