"""Reads FASTA. A record's residues are its text, and its header gives `id` and `description`."""

import codecs
import math
from collections.abc import Iterator

from distcap.data.formats.reader import PLAIN_COLUMN, Malformed, RawRecord, ReadPosition
from distcap.data.formats.text.lines import LineReader
from distcap.format.plan.data_plan import Piece


class FastaReader(LineReader):
    """A record belongs to the piece in which its header starts."""

    _done: tuple[int, int] | None = None
    """`at` and `line` after the last record. Its end is known only once the next header has been read."""

    def records(self) -> Iterator[RawRecord]:
        self.open()
        for header, residues in self._entries():
            self.row += 1
            try:
                yield self._record(header, residues)
            except Malformed as problem:
                yield str(problem), 0

    def _entries(self) -> Iterator[tuple[bytes | None, bytes | None]]:
        """Each header, which text above the first one lacks, and its residues, unless they are too many."""
        limit = self.options.data.max_doc_bytes
        stop = math.inf if self.piece.end is None else self.piece.end - self.byte
        header, residues, size = None, bytearray(), 0
        self._done = self.at, self.line
        for raw in self.lines(past_the_end=True):
            line = b"" if raw is None else raw.removeprefix(codecs.BOM_UTF8).strip()
            is_past = self._done[0] >= stop
            if line.startswith(b">"):
                if header or size:
                    yield header, bytes(residues) if size <= limit else None
                if is_past:
                    return
                header, residues, size, self.first_line = line, bytearray(), 0, self.line
            elif not header and self.piece.start:  # The end of the last piece's record.
                if is_past:
                    return
            elif not line.startswith(b";"):  # A comment.
                self.first_line = self.first_line if header or size else self.line
                letters = b"".join(line.split())
                size += limit + 1 if raw is None else len(letters)
                residues += letters if size <= limit else b""
            self._done = self.at, self.line
        if header or size:
            yield header, bytes(residues) if size <= limit else None

    def _record(self, header: bytes | None, residues: bytes | None) -> RawRecord:
        if header is None:
            raise Malformed("not a FASTA record, which starts with a > line")
        if residues is None:
            raise Malformed(self.options.too_large)
        name, description, *_ = *self.decode(header[1:]).split(maxsplit=1), "", ""
        return {PLAIN_COLUMN: self.decode(residues), "id": name, "description": description}, len(residues)

    def position(self) -> ReadPosition:
        return [self.row, *self._done] if self._done else super().position()

    def split(self, size: int) -> list[Piece]:
        self.open()
        return self.split_at_lines(size)
