"""The base of the text formats: a piece as lines, whatever its compression, encoding and line breaks."""

import codecs
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import IO

from distcap.data.formats.blocks import (
    FIRST_READ,
    as_stream,
    decompress,
    is_compressed,
    join_blocks,
    read_blocks,
    skip_bytes,
)
from distcap.data.formats.reader import Malformed, PieceReader, warn_once
from distcap.data.sources.files import RangeFile
from distcap.data.sources.names import media_kind_of, other_model
from distcap.encoding import binary_type, detect_encoding
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Piece

LFS_POINTER = b"version https://git-lfs"

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    LFS_POINTER: "a Git LFS pointer",
}
_DECOMPRESSED_BLOCK = 1 << 20
# Western text has its accents in ones and twos; longer runs are another alphabet.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xff\xfe|\xfe\xff")
_NAME_THE_ENCODING = "if the file has another encoding, name it in data.encoding"


class NotTextError(DistcapError):
    pass


def not_text(file: RangeFile, what: str) -> NotTextError:
    remedy = (
        "If it is a flat file of token ids, set data.format=uint16 or uint32"
        if what == "binary"
        else "Save its documents as JSONL, CSV, Parquet or plain text"
    )
    if kind := media_kind_of(file.name):
        what = {"images": "an image", "audio": "a sound file"}[kind] if what == "binary" else what
        remedy = other_model(kind)
    elif what == "a tar archive":
        remedy = "Unpack it, or set data.format=webdataset if it holds a sample's files for each document"
    return NotTextError(
        f"{file.location} is {what}, not text", remedy=f"{remedy}. data.kind=bytes reads it as raw bytes."
    )


def _is_wide(encoding: str) -> bool:
    """Whether a line break takes several bytes, as in UTF-16."""
    return len("\n\n".encode(encoding)) - len("\n".encode(encoding)) > 1


def other_format(head: bytes, encoding: str) -> str | None:
    """What a file is, if it is plain from its first bytes that it is not text."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not _is_wide(encoding):
        return "damaged UTF-16"
    what = next((what for magic, what in _OTHER_FORMATS.items() if head.startswith(magic)), None)
    return what or ((binary_type(head) or "binary") if b"\0" * 8 in head[:4096] else None)


def _may_be_western(raw: bytes) -> bool:
    """False for another alphabet, and for UTF-8 with a few bad bytes: Windows-1252 would garble both."""
    text = raw.decode(errors="replace")
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return non_ascii <= 2 * text.count("\ufffd") and not _NOT_WESTERN.search(raw)


class LineReader(PieceReader):
    """`at` counts bytes from the piece's first line, once decompressed and with UTF-16 turned into UTF-8."""

    _compressed: IO[bytes] | None = None
    _produced = 0
    _is_seekable = True

    def open(self) -> None:
        """Look at the first bytes, which settle how the rest is read."""
        start, given = self.piece.start, self.options.data.encoding
        blocks = read_blocks(self.file, max(0, start - 1), self.piece.end)
        if start:
            blocks = self._from_next_line(blocks)
        head = join_blocks(blocks, min(FIRST_READ, (self.piece.end or self.piece.size) - self.byte) or 1)
        if not start and is_compressed(head):
            self._is_seekable, self._compressed = False, as_stream(itertools.chain([head], blocks))
            blocks = decompress(self.file, self._compressed, min(_DECOMPRESSED_BLOCK, self.file.largest_read))
            head = join_blocks(blocks, FIRST_READ)
        if not start:
            encoding = detect_encoding(head[:FIRST_READ]) or "utf-8"
            if given and not (_is_wide(given) and encoding in ("utf-16", "utf-32")):  # Those have a mark.
                encoding = given
            if what := other_format(head, encoding):
                raise not_text(self.file, what)
            if _is_wide(encoding):
                blocks = self._as_utf8(itertools.chain([head], blocks), encoding)
                self._is_seekable, given, head = False, "utf-8", join_blocks(blocks, FIRST_READ)
            if b"\r" in head[: FIRST_READ - 1] and b"\n" not in head[:FIRST_READ]:
                self._is_seekable, head = False, head.replace(b"\r", b"\n")
                blocks = (block.replace(b"\r", b"\n") for block in blocks)
        self.head, self._opening, self._rest = head[:FIRST_READ], head, blocks
        self._given = given

    def decode(self, raw: bytes) -> str:
        """Record by record, since a Windows-1252 file may look like ASCII until long after its head."""
        try:
            return raw.decode(self._given or "utf-8").removeprefix("\ufeff")
        except UnicodeError:
            text = raw.decode("cp1252", errors="replace")
        if self._given or "\ufffd" in text or not (self._is_western and _may_be_western(raw)):
            raise Malformed(f"not {self._given or 'UTF-8'} text; {_NAME_THE_ENCODING}")
        warn_once(f"{self.file.location} is not UTF-8 and is read as Windows-1252; {_NAME_THE_ENCODING}.")
        return text

    @functools.cached_property
    def _is_western(self) -> bool:
        return not self.head.startswith(codecs.BOM_UTF8) and _may_be_western(self.head)

    def _as_utf8(self, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        if "".encode(encoding):
            yield codecs.BOM_UTF8  # This codec drops the byte-order mark, which saved positions count.
        try:
            yield from map(str.encode, codecs.iterdecode(blocks, encoding))
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise DistcapError(
                f"{self.file.location} is not {encoding} text ({reason}); {_NAME_THE_ENCODING}."
            ) from None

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

    def blocks(self) -> Iterator[bytes]:
        """What follows `at`: by a seek where the file needs no conversion."""
        if self._is_seekable and self.at > len(self._opening):
            yield from read_blocks(self.file, self.byte + self.at, self.piece.end)
            return
        for block in skip_bytes(itertools.chain([self._opening], self._rest), self.at):
            self._produced += len(block)
            yield block

    def lines(self, past_the_end: bool = False) -> Iterator[bytes | None]:
        """Each line that starts in the piece, without its break. None stands for one that is too large."""
        limit = self.options.data.max_doc_bytes
        stop = math.inf if self.piece.end is None or past_the_end else self.piece.end - self.byte
        stream = as_stream(self.blocks())
        while self.at < stop and (line := stream.readline(limit + 1)):
            size, end = len(line), line
            while size > limit and not end.endswith(b"\n") and (end := stream.readline(FIRST_READ)):
                size += len(end)
            fits = size - end.endswith(b"\n") <= limit
            # DOS editors end a file with Ctrl-Z.
            line = line[:-1] if line.endswith(b"\n") else line.rstrip(b"\x1a")
            if line or not fits or end.endswith(b"\n"):
                self.at += size
                self.line += 1
                yield line.removesuffix(b"\r") if fits else None

    def progress(self) -> float:
        consumed = self._compressed.tell() if self._compressed else self.file.bytes_read
        ratio = 1 if self._is_seekable else consumed / max(1, self._produced)
        return self.at * ratio / max(1, self.piece.size)

    def split_at_lines(self, size: int) -> list[Piece]:
        return self._even_pieces(self.piece.size, size) if self._is_seekable else [self.piece]
