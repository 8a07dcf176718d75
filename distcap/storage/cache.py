"""Keeps the bytes of remote files that never change in a local folder, which many processes may share.

A file is kept as sparse segments. A segment begins with a checksum for each of its blocks, and a block
is there only if it matches. So nothing needs repair after a kill or a power cut, and a hit takes no lock.
"""

import fcntl
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.storage.local import LocalFolder
from distcap.storage.retry import DEFAULT_RETRY_SECONDS

Fetch = Callable[[int, int], bytes]
"""Exactly the remote bytes from a start to an end."""

_BLOCK = 4096
_SEGMENT_BLOCKS = 16_384  # 64 MiB, so that a filesystem without sparse files wastes little.
_SUM_BYTES = 8
_HEADER = _SUM_BYTES * _SEGMENT_BLOCKS


class ByteCache:
    """A name must stand for one content, for good. Nothing is evicted."""

    def __init__(self, folder: LocalFolder) -> None:
        self.folder = folder

    def whole(self, name: str, fetch: Callable[[], bytes]) -> bytes:
        """A small file, whose size is not known beforehand."""
        with self._opened(name) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            kept = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            if kept[:_SUM_BYTES] == xxhash.xxh3_64_digest(kept[_SUM_BYTES:]):
                return kept[_SUM_BYTES:]
            content = fetch()
            os.ftruncate(descriptor, 0)
            _write(descriptor, memoryview(xxhash.xxh3_64_digest(content) + content), 0)
            return content

    def read(self, name: str, size: int, start: int, end: int, fetch: Fetch) -> memoryview:
        """Part of a file of `size` bytes. Only the blocks that are not here yet are fetched."""
        first, after = start // _BLOCK, -(-end // _BLOCK)
        blocks = np.empty((after - first, _BLOCK), np.uint8)
        at = first
        while at < after:
            stop = min(after, (at // _SEGMENT_BLOCKS + 1) * _SEGMENT_BLOCKS)
            with self._opened(f"{name}/{at // _SEGMENT_BLOCKS:05d}") as descriptor:
                _load(descriptor, at, blocks[at - first : stop - first], size, fetch)
            at = stop
        return blocks.ravel().data[start - first * _BLOCK : end - first * _BLOCK]

    @contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        path = self.folder.root / name
        with self.folder.explaining("caching in", ""):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                yield descriptor
            finally:
                # A child that was forked meanwhile shares the locks, so closing alone would not free them.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                _lock(descriptor, fcntl.F_UNLCK, 0, 0)
                os.close(descriptor)


def open_cache(path: object) -> ByteCache:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "://" in text:
        raise DistcapError("it should be a local folder", key="cache", remedy="Give its path.")
    root = os.path.abspath(os.path.expanduser(text))
    if os.path.exists(root) and not os.path.isdir(root):
        raise DistcapError(f"{text} is a file", key="cache", remedy="Give a folder.")
    return ByteCache(LocalFolder(text, root, DEFAULT_RETRY_SECONDS))


def _load(descriptor: int, first: int, blocks: NDArray[np.uint8], size: int, fetch: Fetch) -> None:
    """Fill `blocks`, which lie in one segment from the file's block `first` on."""
    slot = first % _SEGMENT_BLOCKS
    if not _missing(descriptor, slot, blocks):
        return
    _lock(descriptor, fcntl.F_WRLCK, _HEADER + slot * _BLOCK, blocks.size)
    for low, high in _missing(descriptor, slot, blocks):  # Whoever held the lock may have fetched them.
        content = fetch((first + low) * _BLOCK, min(size, (first + high) * _BLOCK))
        run = blocks[low:high].ravel()
        run[: len(content)], run[len(content) :] = np.frombuffer(content, np.uint8), 0
        _write(descriptor, run.data, _HEADER + (slot + low) * _BLOCK)
        _write(descriptor, _sums(blocks[low:high]).data.cast("B"), (slot + low) * _SUM_BYTES)


def _missing(descriptor: int, slot: int, blocks: NDArray[np.uint8]) -> list[list[int]]:
    """Reads what the segment holds into `blocks`, and gives the start and end of each run that it lacks."""
    sums = np.zeros(len(blocks), np.uint64)
    os.preadv(descriptor, [sums.data], slot * _SUM_BYTES)
    there = np.zeros(len(blocks), bool)
    if sums.any():
        count = os.preadv(descriptor, [blocks.data], _HEADER + slot * _BLOCK) // _BLOCK
        there[:count] = _sums(blocks[:count]) == sums[:count]
    runs: list[list[int]] = np.flatnonzero(np.diff(there, prepend=True, append=True)).reshape(-1, 2).tolist()
    return runs


def _sums(blocks: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Never 0, which is what a hole reads as."""
    sums: NDArray[np.uint64] = blocks.view(np.uint64).sum(axis=1)
    return np.maximum(sums, np.uint64(1))


def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
    """These locks hold between threads too, and end with their process. macOS locks the whole file."""
    if hasattr(fcntl, "F_OFD_SETLKW"):
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqq", kind, os.SEEK_SET, start, length, 0))
    else:
        fcntl.flock(descriptor, fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX)


def _write(descriptor: int, content: memoryview, offset: int) -> None:
    while len(content):
        count = os.pwrite(descriptor, content, offset)
        content, offset = content[count:], offset + count
