"""Packs many small files into one entry of a plan, so that a million of them take megabytes."""

import base64
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Source, SourceFile

_LARGEST_LISTING = 2**31
_encode = json.JSONEncoder(separators=(",", ":")).encode


class ListedFile(NamedTuple):
    name: str
    folder: int
    size: int
    version: str | None
    digest: str | None
    columns: dict[str, Any]

    def pinned(self) -> SourceFile:
        name, folder, size, version, digest, _ = self
        return SourceFile(name=name, folder=folder, format="bytes", size=size, version=version, digest=digest)


class Listing:
    """Holds the files that it is given only in compressed form."""

    def __init__(self) -> None:
        self.count = self._size = 0
        # A small window and hash table, since a thousand listings are filled at once.
        self._compressor = zlib.compressobj(wbits=11, memLevel=4)
        self._packed = bytearray()

    def add(self, file: ListedFile) -> None:
        if not self.count:
            self._first = file
        self.count, self._size = self.count + 1, self._size + file.size
        self._packed += self._compressor.compress(f"{',' if self.count > 1 else ''}{_encode(file)}".encode())

    def finish(self) -> SourceFile:
        packed, self._packed = self._packed + self._compressor.flush(), bytearray()
        return SourceFile(
            name=self._first.name,
            folder=self._first.folder,
            format="files",
            size=max(1, self._size),
            count=self.count,
            listing=base64.b64encode(packed).decode(),
        )


def listed_in(file: SourceFile) -> list[ListedFile]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(file.listing or ""), _LARGEST_LISTING)
        return [ListedFile(*row) for row in json.loads(b"[" + text + b"]")]
    except (ValueError, TypeError, zlib.error):
        raise DistcapError(
            "the plan's list of files is damaged", remedy="Restore job.json, or choose a new output."
        ) from None


def is_listed(source: Source) -> bool:
    return bool(source.files) and source.files[0].format == "files"


def every_file(source: Source) -> Iterator[SourceFile | ListedFile]:
    yield from source.metadata
    for file in source.files:
        yield from listed_in(file) if file.format == "files" else [file]
