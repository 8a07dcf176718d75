"""Reads one sheet of an Excel workbook."""

import csv
import datetime
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from distcap.data.formats.blocks import read_blocks
from distcap.data.formats.columns import USUAL_NAMES, as_text, matching, wanted_columns
from distcap.data.formats.reader import PieceReader, RawRecord, warn_once
from distcap.data.formats.text.csv_header import Header, find_header
from distcap.errors import DistcapError
from distcap.extras import require_extra

_FIRST_ROWS = 130


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    is_a_date = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value.date() if is_a_date else value


def _text(value: Any) -> str:
    return "" if value is None else as_text(value)


def _first_lines(sheet: Any) -> list[str]:
    """The top of a sheet as CSV, a line a row, so that its header is found by the same rules."""
    rows = [
        [" ".join(_text(_value(cell)).split()) for cell in row]
        for row in itertools.islice(sheet.rows, _FIRST_ROWS)
    ]
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().splitlines() if any(map(any, rows)) else []


class XlsxReader(PieceReader):
    """`line` is the number of the sheet's row."""

    _formulas: Iterator[tuple[int, Any]] | None = None

    def records(self) -> Iterator[RawRecord]:
        require_extra("xlsx", "Reading .xlsx files")
        self._content = b"".join(read_blocks(self.file))
        try:
            yield from self._records()
        except DistcapError:
            raise
        except Exception as error:  # The zip, its XML and the library each fail in their own ways.
            raise self.file.damaged("Excel workbook", error) from None

    def _sheets(self, results: bool) -> dict[str, Any]:
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            book = openpyxl.load_workbook(io.BytesIO(self._content), read_only=True, data_only=results)
        self._stated_rows = {sheet.title: sheet.max_row or 0 for sheet in book.worksheets}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
        return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}

    def _choose(self, sheets: dict[str, Any]) -> tuple[str, Header] | None:
        """The first sheet that has the document's column, or else the first that has anything."""
        tops = {name: lines for name, sheet in sheets.items() if (lines := _first_lines(sheet))}
        if not tops:
            return None
        columns = self.options.needed or USUAL_NAMES

        def has_the_column(name: str) -> bool:
            cells = list(itertools.chain.from_iterable(csv.reader(tops[name])))
            return any(matching(column, cells) for column in columns)

        name, location = next(filter(has_the_column, tops), next(iter(tops))), self.file.location
        if others := ", ".join(repr(other) for other in tops if other != name):
            warn_once(f"{location}: only the sheet {name!r} is read. To read {others}, save each as a file.")
        return name, find_header(tops[name], ",", ",", self.options.needed, location)

    def _records(self) -> Iterator[RawRecord]:
        sheets = self._sheets(results=True)
        if not (chosen := self._choose(sheets)):
            return
        self._sheet, header = chosen
        names = header.names
        wanted = wanted_columns(names, self.options, self.file.location) if self.options.needed else []
        done = max(self.line, header.line)
        for number, row in itertools.islice(enumerate(sheets[self._sheet].rows, 1), done, None):
            values = [*map(_value, row), *[None] * len(names)][: len(names)]
            texts = list(map(_text, values))
            self.first_line = self.line = number
            problem = self._problem(row, [(name, names.index(name)) for name in wanted])
            if problem or (any(map(str.strip, texts)) and (len(names) == 1 or texts != names)):
                self.row += 1
                fields = {name: value for name, value in zip(names, values, strict=True) if name}
                yield problem or fields, sum(map(len, texts))

    def _problem(self, row: Any, columns: list[tuple[str, int]]) -> str | None:
        for name, place in columns:
            cell = row[place] if place < len(row) else None
            if cell and cell.data_type == "e" and matching(name, self.options.needed):
                return f"{name!r} holds the error {cell.value}"
            if cell and cell.value is None and cell.data_type == "n" and self._is_a_formula(place):
                return f"{name!r} holds a formula whose result was not saved"
        return None

    def _is_a_formula(self, place: int) -> bool:
        """The library gives results or formulas, so the sheet is read again once a cell seems empty."""
        if self._formulas is None:
            self._formulas = enumerate(self._sheets(results=False)[self._sheet].rows, 1)
            self._formula_row = next(self._formulas)
        while self._formula_row[0] < self.line:
            self._formula_row = next(self._formulas)
        return bool(self._formula_row[1][place].data_type == "f")

    def progress(self) -> float:
        return self.line / max(self.line, self._stated_rows[self._sheet], 1)
