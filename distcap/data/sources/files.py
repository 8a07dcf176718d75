"""A source file whose bytes are fetched by range, with retries, and only while it is what was planned."""

import io
import os
from abc import ABC, abstractmethod
from typing import Any

import xxhash

from distcap.errors import DistcapError
from distcap.format.plan.data_plan import SourceFile
from distcap.storage.retry import describe, retrying


class RangeFile(ABC):
    """Asking for a range again is harmless, so a broken connection loses and repeats nothing."""

    largest_read = 4 << 20

    def __init__(self, location: str, file: SourceFile, retry_seconds: float) -> None:
        self.location = location
        """For messages: it holds no credentials."""
        self.file = file
        self.name, self.format, self.size = file.name, file.format, file.size
        self.notes: dict[str, Any] = {}
        """What one piece's reader learnt of the file, for the readers of its other pieces."""
        self._retry_seconds = retry_seconds

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.file.size)
        if start >= end:
            return b""
        try:
            raw = retrying(f"reading {self.location}", lambda: self._fetch(start, end), self._retry_seconds)
        except FileNotFoundError:
            raise self.changed("it is gone") from None
        except OSError as error:
            raise unreadable(self.location, error) from None
        if len(raw) != end - start:
            raise self.changed("it is shorter now")
        return raw

    def changed(self, how: str) -> DistcapError:
        return DistcapError(
            f"{self.location} changed since the job was planned ({how}). Put the planned file back, with its "
            "modification time, or choose a new output."
        )

    def check(self, size: int | None, version: str | None) -> None:
        if size is not None and size != self.file.size:
            raise self.changed(f"{self.file.size:,} bytes then, {size:,} now")
        if version and self.file.version and version != self.file.version and not self._is_a_copy(version):
            raise self.changed("it was modified")

    def _is_a_copy(self, version: str) -> bool:
        return False

    @abstractmethod
    def _fetch(self, start: int, end: int) -> bytes: ...

    def close(self) -> None:  # noqa: B027
        """Most kinds hold nothing open between reads."""


def unreadable(location: str, error: BaseException) -> DistcapError:
    return DistcapError(
        f"data.source: cannot read {location} ({describe(error)}). "
        "Check its permissions, and the credentials in the environment or run.source_options."
    )


def content_digest(path: str) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class LocalFile(RangeFile):
    largest_read = 1 << 20
    _copy_version: str | None = None

    def _fetch(self, start: int, end: int) -> bytes:
        with open(self.location, "rb") as file:
            file.seek(start)
            raw = file.read(end - start)
            status = os.fstat(file.fileno())
        self.check(status.st_size, str(status.st_mtime_ns))
        return raw

    def _is_a_copy(self, version: str) -> bool:
        if self.file.digest and version != self._copy_version:
            self._copy_version = version if content_digest(self.location) == self.file.digest else None
        return version == self._copy_version


class MemoryFile(RangeFile):
    def __init__(self, location: str, file: SourceFile, content: bytes) -> None:
        super().__init__(location, file, retry_seconds=0)
        self._content = content

    def _fetch(self, start: int, end: int) -> bytes:
        return self._content[start:end]


class Seekable(io.RawIOBase):
    """A stored file as the file object that libraries take."""

    def __init__(self, stored: RangeFile) -> None:
        self._stored = stored
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._stored.size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        raw = self._stored.read(self._at, self._stored.size if size < 0 else self._at + size)
        self._at += len(raw)
        return raw

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        raw = self.read(len(view))
        view[: len(raw)] = raw
        return len(raw)
