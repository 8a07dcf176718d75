"""Copies byte ranges of a shard into memory, in few requests.

A memory map would save a copy, but a shard that is cut under it kills the process with SIGBUS.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distcap.format.output.reader import Output
from distcap.format.shard.receipt import ShardEntry
from distcap.storage.byte_ranges import coalesce
from distcap.storage.local import LocalFolder
from distcap.storage.memory import MemoryFolder
from distcap.storage.s3.folder import S3Folder

REQUEST_BYTES = 8_000_000
_LONG_COPY = 100_000

ByteTarget = tuple[int, memoryview]
"""An offset in the tar, and the memory that its bytes go to."""


@dataclass(slots=True)
class RangeRequest:
    start: int
    end: int
    targets: list[ByteTarget]

    def deliver(self, content: memoryview) -> None:
        for offset, target in self.targets:
            part = content[offset - self.start : offset - self.start + len(target)]
            if len(target) < _LONG_COPY:
                target[:] = part
            else:
                np.copyto(np.asarray(target), np.asarray(part))  # NumPy releases the GIL.


def requests_for(targets: Iterable[ByteTarget], gap: int) -> Iterator[RangeRequest]:
    """Long targets are cut up, and sorted ones at most `gap` bytes apart are fetched together."""
    parts = [
        (offset + at, target[at : at + REQUEST_BYTES])
        for offset, target in targets
        for at in range(0, len(target), REQUEST_BYTES)
    ]
    for start, end, covered in coalesce([(at, len(part)) for at, part in parts], gap, REQUEST_BYTES):
        yield RangeRequest(start, end, parts[covered])


def fetch_remote(output: Output, entry: ShardEntry, request: RangeRequest) -> None:
    folder, start, end = output.folder, request.start, request.end
    if not (
        isinstance(folder, S3Folder)
        and output.cache is None
        and folder.ranges.read_into(folder.full(entry.path), start, end, request.targets)
    ):
        request.deliver(memoryview(output.read(entry, start, end)))


def fetch_local(output: Output, entry: ShardEntry, targets: Sequence[ByteTarget], gap: int | None) -> None:
    """With no `gap`, the kernel copies straight into each target."""
    folder = output.folder
    if isinstance(folder, MemoryFolder):
        RangeRequest(0, entry.bytes, list(targets)).deliver(folder.view(entry.path))
        return
    assert isinstance(folder, LocalFolder)

    def fill(descriptor: int, offset: int, target: memoryview) -> None:
        while (count := os.preadv(descriptor, [target], offset)) < len(target):
            if not count:
                raise output.damaged(entry, "is cut short")
            offset, target = offset + count, target[count:]

    def read() -> None:
        with open(f"{folder.root}/{entry.path}", "rb", buffering=0) as file:
            descriptor = file.fileno()
            if (size := os.fstat(descriptor).st_size) != entry.bytes:
                state = "is cut short" if size < entry.bytes else "is too long"
                raise output.damaged(entry, f"{state}: it has {size:,} bytes, not {entry.bytes:,}")
            if gap is None:
                # The loop is as bare as can be, since it holds the GIL between short reads.
                for offset, target in targets:
                    if os.preadv(descriptor, (target,), offset) < len(target):
                        fill(descriptor, offset, target)
                return
            for request in requests_for(targets, gap):
                content = memoryview(bytearray(request.end - request.start))
                fill(descriptor, request.start, content)
                request.deliver(content)

    try:
        folder.request("reading", entry.path, read)
    except FileNotFoundError:
        raise output.damaged(entry, "is missing") from None
