"""The base of the text formats: a piece as lines, whatever its compression, encoding and line breaks."""

import itertools
from collections.abc import Iterator

from distcap.data.formats.blocks import FIRST_READ, Unpacker, gathered, is_packed, raw_blocks, skipping
from distcap.data.formats.encodings import Decoder, as_utf8, wide_encoding
from distcap.data.formats.reader import PieceReader
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Piece

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "packed with xz",
    b"BZh91AY": "packed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}


class NotTextError(DistcapError):
    pass


class LineReader(PieceReader):
    """`at` counts bytes from the piece's first line, after unpacking and after turning UTF-16 into UTF-8."""

    _unpacker: Unpacker | None = None
    _consumed = 0
    _produced = 0
    _is_plain = True

    def open(self) -> None:
        """Look at the first bytes, which settle how the rest is read."""
        start, encoding = self.piece.start, self.options.data.encoding
        blocks = self._counted(raw_blocks(self.file, max(0, start - 1), self.piece.end))
        if start:
            blocks = self._from_next_line(blocks)
        head = gathered(blocks, min(FIRST_READ, (self.piece.end or self.piece.size) - self.byte) or 1)
        if not start:
            if is_packed(head):
                self._is_plain, self._unpacker = False, Unpacker(self.file.location)
                blocks = self._unpacker.blocks(itertools.chain([head], blocks))
                head = gathered(blocks, FIRST_READ)
            self._refuse_other_formats(head)
            if wide := wide_encoding(head, encoding):
                self._is_plain, encoding = False, "utf-8"
                blocks = as_utf8(itertools.chain([head], blocks), wide, self.file.location)
                head = gathered(blocks, FIRST_READ)
            if b"\r" in head[: FIRST_READ - 1] and b"\n" not in head[:FIRST_READ]:
                self._is_plain, head = False, head.replace(b"\r", b"\n")
                blocks = (block.replace(b"\r", b"\n") for block in blocks)
        self.head = head[:FIRST_READ]
        self.decode = Decoder(self.head, encoding, self.file.location)
        self._opening, self._rest = head, blocks

    def _from_next_line(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        assert self.piece.end is not None
        self.byte = self.piece.start - 1
        for block in blocks:
            before, found, after = block.partition(b"\n")
            self.byte += len(before) + len(found)
            if self.byte >= self.piece.end:
                break
            if found:
                return itertools.chain([after], blocks)
        return iter(())

    def _counted(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._consumed += len(block)
            yield block

    def _refuse_other_formats(self, head: bytes) -> None:
        what = next((what for magic, what in _OTHER_FORMATS.items() if head.startswith(magic)), None)
        if what is None and b"\0" * 8 in head[:4096]:
            what = "binary"
        if what:
            raise NotTextError(
                f"{self.file.location} is {what}, not text. Save its documents as JSONL, CSV, Parquet or "
                "plain text, or set data.kind=bytes to read it as raw bytes."
            )

    def blocks(self) -> Iterator[bytes]:
        """What follows `at`: by a seek where the file is stored as it is read."""
        if self._is_plain and self.at > len(self._opening):
            yield from raw_blocks(self.file, self.byte + self.at, self.piece.end)
            return
        for block in skipping(itertools.chain([self._opening], self._rest), self.at):
            self._produced += len(block)
            yield block

    def lines(self) -> Iterator[bytes | None]:
        """Each line that starts in the piece, without its break. None stands for one that is too large."""
        limit = self.options.data.max_doc_bytes
        stop = None if self.piece.end is None else self.piece.end - self.byte
        if stop is not None and self.at >= stop:
            return
        held: list[bytes] = []  # The start of a line that runs on into the next block.
        size = 0
        for block in self.blocks():
            *whole, rest = block.split(b"\n")
            for line in whole:
                if size:
                    line, size, held = b"".join([*held, line]), size + len(line), []
                length, size = size or len(line), 0
                self.at += length + 1
                self.line += 1
                yield line.removesuffix(b"\r") if length <= limit else None
                if stop is not None and self.at >= stop:
                    return
            size += len(rest)
            held.append(rest)
            if size > limit or not size:
                held.clear()
        last = b"".join(held).rstrip(b"\x1a")  # DOS editors end a file with Ctrl-Z.
        if last or size > limit:
            self.at += size
            self.line += 1
            yield last.removesuffix(b"\r") if size <= limit else None

    def progress(self) -> float:
        consumed = self._unpacker.consumed if self._unpacker else self._consumed
        stored_a_byte = 1 if self._is_plain else consumed / max(1, self._produced)
        return self.at * stored_a_byte / max(1, self.piece.size)

    def split_at_lines(self, size: int) -> list[Piece]:
        return self._even_pieces(self.piece.size, size) if self._is_plain else [self.piece]
