"""Reads a file block by block, decompressing gzip, zstd, bzip2 and xz."""

import bz2
import functools
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distcap.data.sources.files import RangeFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FIRST_READ = 1 << 16

_OVERRUN_READ = 1 << 10
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
_COMPRESSED_READ = 1 << 14
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    # The second is the skippable frame that pzstd starts with.
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": functools.partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\0": lzma.LZMADecompressor,
}


def read_blocks(file: RangeFile, start: int = 0, end: int | None = None) -> Iterator[bytes]:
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


def is_compressed(head: bytes) -> bool:
    return head.startswith(_GZIP_MAGIC) or any(re.match(magic, head) for magic in _DECOMPRESSORS)


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._block, self._rest, self._position = io.BytesIO(), filter(None, blocks), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(next(self._rest, b""))
            count = self._block.readinto(buffer)
        self._position += count
        return count


def as_stream(blocks: Iterable[bytes]) -> io.BufferedReader:
    """A file object, which takes the next block only when it needs it."""
    return io.BufferedReader(_BlockStream(blocks), 1 << 16)


def decompress(file: RangeFile, stream: io.BufferedReader, block_size: int) -> Iterator[bytes]:
    head = stream.peek()
    start_frame = next((start for magic, start in _DECOMPRESSORS.items() if re.match(magic, head)), None)
    try:
        if start_frame:
            yield from _frames(stream, start_frame, block_size)
            return
        with gzip.open(stream) as content:
            while block := content.read(block_size):
                yield block
    except (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        cause = "it ends too soon" if isinstance(error, EOFError) else error
        raise file.damaged("compressed file", cause) from None


def _frames(stream: io.BufferedReader, start_frame: Callable[[], Any], block_size: int) -> Iterator[bytes]:
    """The libraries' file objects refuse padding (zstd), or drop what follows it in silence (bzip2, xz)."""
    rest = b""
    while rest := rest or stream.read(_COMPRESSED_READ):
        if not (rest := rest.lstrip(b"\0")):
            continue
        frame = start_frame()
        while not frame.eof:
            if frame.needs_input and not (rest := rest or stream.read(_COMPRESSED_READ)):
                raise EOFError
            if block := frame.decompress(rest, block_size):
                yield block
            rest = b""
        rest = frame.unused_data


def join_blocks(blocks: Iterator[bytes], size: int) -> bytes:
    """The next blocks, joined, until they make up the size or there are no more."""
    parts, have = [], 0
    while have < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        have += len(block)
    return b"".join(parts)


def skip_bytes(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        if count < len(block):
            yield block[count:]
            yield from blocks
            return
        count -= len(block)
