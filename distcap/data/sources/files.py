"""A source file whose bytes are fetched by range, with retries, and only while it is what was planned."""

import hashlib
import os
from abc import ABC, abstractmethod
from typing import IO, Any

import xxhash
from fsspec.spec import AbstractBufferedFile

from distcap.errors import DistcapError
from distcap.format.plan.data_plan import SourceFile
from distcap.storage.retry import describe, retrying


class RangeFile(ABC):
    """Asking for a range again is harmless, so a broken connection loses and repeats nothing."""

    largest_read = 4 << 20

    def __init__(self, location: str, file: SourceFile, retry_seconds: float) -> None:
        self.location = location
        """For messages: it holds no credentials."""
        self.planned = file
        self.name, self.format, self.size = file.name, file.format, file.size
        self.layout = file.layout
        self.bytes_read = 0
        self.cache: dict[str, Any] = {}
        """What one piece's reader learnt of the file, for the readers of its other pieces."""
        self._retry_seconds = retry_seconds

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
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
        self.bytes_read += len(raw)
        return raw

    def open(self) -> IO[bytes]:
        """A seekable file object, for libraries that take one."""
        return _FileObject(self)

    def damaged(self, what: str, cause: object) -> DistcapError:
        cause = " ".join(str(cause).split())[:200] or type(cause).__name__
        return DistcapError(f"{self.location} is not a whole {what} ({cause}). Save or download it again.")

    def changed(self, how: str) -> DistcapError:
        return DistcapError(
            f"{self.location} changed since the job was planned ({how}). Put the planned file back, with its "
            "modification time, or choose a new output."
        )

    def check(self, size: int | None, version: str | None) -> None:
        if size is not None and size != self.size:
            raise self.changed(f"{self.size:,} bytes then, {size:,} now")
        if (
            version
            and self.planned.version
            and version != self.planned.version
            and not self._is_a_copy(version)
        ):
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
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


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
        if self.planned.digest and version != self._copy_version:
            self._copy_version = version if content_digest(self.location) == self.planned.digest else None
        return version == self._copy_version


class _FileObject(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, file: RangeFile) -> None:
        self._fetch_range = file.read
        # With no cache, a reader of a few columns fetches only those. `readline` goes by the block size.
        super().__init__(None, file.location, block_size=1 << 10, cache_type="none", size=file.size)
