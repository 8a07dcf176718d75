"""Reads CSV and TSV files. Every cell stays the text that was typed."""

import collections
import contextlib
import csv
from collections.abc import Iterator
from typing import NamedTuple

from distcap.data.formats.columns import wanted_columns
from distcap.data.formats.reader import Malformed, RawRecord, ReadPosition
from distcap.data.formats.text.csv_header import Header, find_header
from distcap.data.formats.text.lines import LineReader
from distcap.job.quantities import counted

csv.field_size_limit(2**31 - 1)  # data.max_doc_bytes bounds a cell before the parser sees it.


class _Line(NamedTuple):
    text: str | Malformed
    at: int
    """Where it ends."""
    number: int


class DelimitedReader(LineReader):
    """A quoted cell may span lines, so a file is never split."""

    _done: _Line | None = None
    """The last line that was used. Lines beyond it may have been read, in search of a closing quote."""

    def records(self) -> Iterator[RawRecord]:
        self.open()
        header = self._header()
        if not header.names:
            return
        wanted_columns(header.names, self.options, self.file.location)
        self._put_back: collections.deque[_Line] = collections.deque()
        self._fresh = self._decoded()
        while line := self._next_line():
            if line.number <= header.line:
                continue
            self.first_line = line.number
            try:
                record = self._record(self._cells(line, header), header)
            except Malformed as problem:
                record = str(problem), 0
            if record:
                self.row += 1
                yield record

    def position(self) -> ReadPosition:
        return [self.row, self._done.at, self._done.number] if self._done else super().position()

    def _header(self) -> Header:
        lines = []
        for raw in self.head.split(b"\n"):
            try:
                lines.append(self._text(raw))
            except Malformed:
                lines.append(raw.decode(errors="replace"))
        usual = "\t" if self.file.format == "tsv" else ","
        options = self.options
        return find_header(lines, usual, options.data.delimiter, options.needed, self.file.location)

    def _text(self, raw: bytes) -> str:
        """Python's csv module on Windows often ends a row with CR CR LF."""
        return self.decode(raw.rstrip(b"\r"))

    def _decoded(self) -> Iterator[_Line]:
        for raw in self.lines():
            try:
                text: str | Malformed = Malformed(self.options.too_large) if raw is None else self._text(raw)
            except Malformed as problem:
                text = problem
            yield _Line(text, self.at, self.line)

    def _next_line(self) -> _Line | None:
        line = self._put_back.popleft() if self._put_back else next(self._fresh, None)
        self._done = line or self._done
        return line

    def _cells(self, first: _Line, header: Header) -> list[str]:
        if isinstance(first.text, Malformed):
            raise first.text
        width = len(header.names)
        if width == 1 and not first.text.startswith('"'):
            return [first.text]
        if '"' not in first.text:
            plain = first.text.split(header.delimiter)
            return [plain[0], *(cell.lstrip(" ") for cell in plain[1:])] if header.is_spaced else plain
        # Many TSV files quote nothing, and there a cell may well start with a quotation mark.
        may_be_plain = header.delimiter == "\t" and first.text.count("\t") == width - 1
        later: list[_Line] = []
        with contextlib.suppress(csv.Error):
            cells = next(
                csv.reader(
                    self._record_lines(first, later),
                    delimiter=header.delimiter,
                    skipinitialspace=header.is_spaced,
                    strict=True,
                )
            )
            if not may_be_plain or (len(cells) == width and not _are_rows(later, width)):
                return cells
        self._put_back.extendleft(reversed(later))
        self._done = first
        if may_be_plain:
            return first.text.split("\t")
        raise Malformed("a quoted cell is not closed, or text follows its closing quote")

    def _record_lines(self, first: _Line, later: list[_Line]) -> Iterator[str]:
        """The first line, and as many more as the parser asks for."""
        yield str(first.text)  # Its break comes with the next line, which spares a copy of a long one.
        while line := self._next_line():
            later.append(line)
            is_too_large = line.at - first.at + len(str(first.text)) > self.options.data.max_doc_bytes
            if is_too_large or isinstance(line.text, Malformed):
                self._pass_the_closing_quote(line)
                raise line.text if isinstance(line.text, Malformed) else Malformed(self.options.too_large)
            yield f"\n{line.text}"

    def _pass_the_closing_quote(self, line: _Line | None) -> None:
        while line and (isinstance(line.text, Malformed) or line.text.count('"') % 2 == 0):
            line = self._next_line()

    def _record(self, cells: list[str], header: Header) -> RawRecord | None:
        """None for a blank row, and for the header again, as in files that were joined."""
        width = len(header.names)
        if not any(map(str.strip, cells)) or (width > 1 and cells == header.names):
            return None
        named = (
            max(place + 1 for place, name in enumerate(header.names) if name) if len(cells) != width else 0
        )
        if len(cells) < named or any(map(str.strip, cells[width:])):
            raise Malformed(
                f"{counted(len(cells), 'cell')} where the header has {width}; a cell that holds "
                f"{header.delimiter!r} needs quotes, and data.delimiter names another delimiter"
            )
        fields = dict(zip(header.names, cells, strict=False))
        fields.pop("", None)
        return fields, sum(map(len, cells))


def _are_rows(lines: list[_Line], width: int) -> bool:
    """Whether lines that a quotation mark seems to swallow are whole rows themselves."""
    return bool(lines) and width > 1 and all(str(line.text).count("\t") == width - 1 for line in lines)
