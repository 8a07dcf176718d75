"""Reads a stored file block by block, unpacking gzip and zstd."""

import zlib
from collections.abc import Iterator
from typing import Any

import zstandard

from distcap.data.sources.files import RangeFile
from distcap.errors import DistcapError

FIRST_READ = 1 << 16

_GZIP = b"\x1f\x8b\x08"
_ZSTD = (
    b"\x28\xb5\x2f\xfd",
    b"\x50\x2a\x4d\x18",
)  # The second is the skippable frame that pzstd starts with.
_OVERRUN_READ = 1 << 10
# An unpacker is fed in sips, since a kilobyte of zstd may hold 32 MB.
_SIP = 1 << 10


def raw_blocks(file: RangeFile, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """To the end of the file. Reads grow, but are small again past `end`, where little is used."""
    size = FIRST_READ
    while start < file.size:
        if start == end:
            size = _OVERRUN_READ
        stop = min(start + size, end) if end is not None and start < end else start + size
        block = file.read(start, stop)
        yield block
        start += len(block)
        size = min(size + size // 2, file.largest_read)


def is_packed(head: bytes) -> bool:
    return head.startswith((_GZIP, *_ZSTD))


class Unpacker:
    """Unlike the libraries' file objects, it counts what it consumes and notices a zstd file cut short."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.consumed = 0

    def blocks(self, packed: Iterator[bytes]) -> Iterator[bytes]:
        frame = None
        is_gzip = None
        for block in packed:
            is_gzip = block.startswith(_GZIP) if is_gzip is None else is_gzip
            for start in range(0, len(block), _SIP):
                sip = block[start : start + _SIP]
                self.consumed += len(sip)
                while sip := (sip if frame else sip.lstrip(b"\0")):  # Zeros may pad the end.
                    frame = frame or self._frame(is_gzip)
                    try:
                        unpacked = frame.decompress(sip)
                    except (zlib.error, zstandard.ZstdError) as error:
                        raise self._damaged(str(error)) from None
                    sip, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
                    if unpacked:
                        yield unpacked
        if frame:
            raise self._damaged("it ends too soon")

    @staticmethod
    def _frame(is_gzip: bool) -> Any:
        if is_gzip:
            return zlib.decompressobj(wbits=31)
        return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()

    def _damaged(self, cause: str) -> DistcapError:
        return DistcapError(f"{self._location} cannot be unpacked ({cause}). Save or download it again.")


def gathered(blocks: Iterator[bytes], size: int) -> bytes:
    """The next blocks, joined, until they make up the size or there are no more."""
    parts, have = [], 0
    while have < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        have += len(block)
    return b"".join(parts)


def first_bytes(file: RangeFile, size: int) -> bytes:
    """How the file's content starts, once it is unpacked."""
    head = file.read(0, size)
    if is_packed(head):
        head = gathered(Unpacker(file.location).blocks(raw_blocks(file)), size)
    return head[:size]


def skipping(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        if count < len(block):
            yield block[count:]
            yield from blocks
            return
        count -= len(block)
