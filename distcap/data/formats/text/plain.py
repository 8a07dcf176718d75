"""Reads plain text: a document a line, or a document a file."""

from collections.abc import Iterator

from distcap.data.formats.blocks import join_blocks
from distcap.data.formats.reader import PLAIN_COLUMN, Malformed, RawRecord
from distcap.data.formats.text.lines import LineReader, NotTextError
from distcap.encoding import binary_type
from distcap.format.plan.data_plan import Piece


class TextReader(LineReader):
    def records(self) -> Iterator[RawRecord]:
        if self.options.data.text_unit == "file":
            if self.row == 0:
                self.row = 1
                yield self._whole_file()
            return
        self.open()
        for line in self.lines():
            self.row += 1
            self.first_line = self.line
            yield self._record(line)

    def _whole_file(self) -> RawRecord:
        limit = self.options.data.max_doc_bytes
        try:
            self.open()
        except NotTextError as error:
            return error.problem.removeprefix(f"{self.file.location} is "), 0
        if self._is_seekable and self.piece.size > limit:
            return self._record(None)
        raw = join_blocks(self.blocks(), limit + 1)
        self.at = len(raw)
        record = self._record(raw.replace(b"\r\n", b"\n") if len(raw) <= limit else None)
        what = isinstance(record[0], str) and binary_type(self.head)
        return (f"{what}, not text", 0) if what else record

    def _record(self, raw: bytes | None) -> RawRecord:
        if raw is None:
            return self.options.too_large, 0
        try:
            return {PLAIN_COLUMN: self.decode(raw)}, len(raw)
        except Malformed as problem:
            return str(problem), 0

    def split(self, size: int) -> list[Piece]:
        if self.options.data.text_unit == "file":
            return [self.piece]
        self.open()
        return self.split_at_lines(size)
