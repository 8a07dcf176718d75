"""What an output needs from its storage."""

import errno
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from distcap.errors import DistcapError, FailureError
from distcap.job.secrets import redacted
from distcap.storage.retry import describe, retrying, s3_code

T = TypeVar("T")

Buffer = bytes | bytearray | memoryview

STAGING = ".staging"
PROBE_BYTES = b"distcap checks that it can publish a file here\n"

_CHUNK_BYTES = 32 * 2**20
_STAGING_TRIES = 8
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_S3_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")


class FileInfo(NamedTuple):
    size: int
    modified: float


class StagedFile(ABC):
    """A file that is being written, and is not visible yet."""

    @abstractmethod
    def write(self, buffers: Sequence[Buffer]) -> None:
        """Append flat byte buffers. The caller may reuse them afterwards."""

    @abstractmethod
    def sync(self) -> None:
        """Finish writing, and wait until every byte is safely stored."""

    @abstractmethod
    def publish(self) -> bool:
        """Make the file visible, whole, unless one is there. False if so. A file is never overwritten."""

    @abstractmethod
    def discard(self) -> None:
        """Free what is left of the staging. Safe at any time and from any thread, and never raises.

        Whatever another thread goes on to do with this file, no part of it is published.
        """


class StagingRemovedError(FailureError):
    """A staged file vanished before it was published."""


class UploadConflictError(StagingRemovedError):
    """The server has spoilt an upload, and takes only a new one."""


class GarbledError(DistcapError):
    """The storage changes what is written to it."""


def _allow() -> None:
    pass


class Folder(ABC):
    """An output's folder. Paths are relative to it. Safe to use from threads, and to pickle or fork."""

    exclusive = True
    """Whether exactly one of two racing publishers is sure to win."""
    requests_at_once = 16
    """How many small reads are worth having under way together."""
    commits_at_once = 3
    """How many shards may wait for an fsync or the end of an upload while the next is written."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        self.name = redacted(url).rstrip("/") or "/"
        self.retry_seconds = retry_seconds
        self._probed = False
        self.before_writing: Callable[[], None] = _allow
        """Called before a file or folder appears or goes. It raises if this folder is no longer ours."""

    def where(self, path: str) -> str:
        """For messages."""
        return f"{self.name}/{path}" if path else self.name

    def staging_removed(self, path: str) -> StagingRemovedError:
        return StagingRemovedError(
            f"{self.where(path)} was removed while it was being written, perhaps by `distcap verify "
            "--repair`. Run the same command again."
        )

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Fewer bytes than asked for if the file ends early; FileNotFoundError if it is not there."""

    @abstractmethod
    def entries(self, path: str, prefix: str = "") -> dict[str, FileInfo]:
        """A folder's files and subfolders by name, never from a cache. Empty if there is no such folder."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def stage(self, path: str, expected_bytes: int) -> StagedFile: ...

    @abstractmethod
    def replace(self, path: str, content: bytes) -> None:
        """Write a small file, whole, over whatever is there."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def move(self, path: str, target: str) -> None: ...

    def clear_staging(self, subfolders: Sequence[str]) -> int:
        """Free what killed writers left staged for paths in `subfolders`, and count it.

        On S3 an upload elsewhere may be another program's. Whatever is in .staging is ours.
        """
        stale = [name for name in self.names(STAGING) if name.endswith(".part")]
        for name in stale:
            self.remove(f"{STAGING}/{name}")
        return len(stale)

    def names(self, path: str) -> list[str]:
        """Like `entries`, for when sizes and times are not needed."""
        return list(self.entries(path))

    @abstractmethod
    def remove_tree(self, path: str) -> None:
        """Remove a folder and all that is in it, if it is there."""

    def probe(self) -> None:
        """Publish a file and read it back, once, so that a storage that cannot is known before any work."""
        if not self._probed:
            self._probe()
            self._probed = True

    def _probe(self) -> None:
        with self._probe_path() as path:
            self.create(path, PROBE_BYTES)
            self._require_probe_bytes(path)

    @contextmanager
    def _probe_path(self) -> Iterator[str]:
        """Named like a staged file, so it is in no job's way, and the merge clears it if we cannot."""
        path = f"{STAGING}/{uuid.uuid4().hex}-probe.part"
        try:
            yield path
        except GarbledError:
            self._remove_probe(path)
            raise
        self._remove_probe(path)

    def _remove_probe(self, path: str) -> None:
        with suppress(DistcapError):  # A policy may allow writing, and not deleting.
            self.remove(path)

    def _require_probe_bytes(self, path: str) -> None:
        if self.read_if_present(path) not in (PROBE_BYTES, None):  # Another rank's merge may have cleared it.
            raise GarbledError(
                f"{self.name} gave back other bytes than were written to it", remedy="Choose another storage."
            )

    def free_bytes(self) -> int | None:
        return None

    def read_if_present(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def read_in_chunks(self, path: str) -> Iterator[bytes]:
        start = 0
        while chunk := self.read(path, start, start + _CHUNK_BYTES):
            yield chunk
            if len(chunk) < _CHUNK_BYTES:
                return
            start += len(chunk)

    def create(self, path: str, content: bytes) -> bool:
        """Write a small file, whole, unless one is there. False if so."""
        return self.write_whole(path, content, lambda staged: staged.publish())

    def ensure(self, path: str, content: bytes) -> None:
        """Write a small file that racing writers agree on, but of which an outdated one may be there."""
        if not self.create(path, content) and self.read_if_present(path) != content:
            self.replace(path, content)

    def write_whole(self, path: str, content: bytes, publish: Callable[[StagedFile], T]) -> T:
        """It starts again if another rank's merge clears the staging meanwhile."""
        for _ in range(_STAGING_TRIES):
            staged = self.stage(path, len(content))
            try:
                staged.write([content])
                staged.sync()
                return publish(staged)
            except StagingRemovedError:
                continue
            finally:
                staged.discard()
        raise self.staging_removed(path)

    def request(self, verb: str, path: str, action: Callable[[], T]) -> T:
        """Do something that is safe to repeat. Transient faults are retried; others name their cause."""
        with self.explaining(verb, path):
            return retrying(f"{verb} {self.where(path)}", action, self.retry_seconds)

    @contextmanager
    def explaining(self, verb: str, path: str) -> Iterator[None]:
        """Like `request`, for what must not be repeated."""
        try:
            yield
        except DistcapError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError | FileExistsError) and s3_code(error) != "NoSuchBucket":
                raise
            raise _explained(f"{verb} {self.where(path)}", error) from error


def _explained(what: str, error: Exception) -> DistcapError:
    number, code, cause = getattr(error, "errno", None), s3_code(error), describe(error)
    if code == "NoSuchBucket":
        return DistcapError(f"{what}: the bucket does not exist. Check its name, or create it first.")
    if number in _FULL or code in _S3_FULL:
        return FailureError(
            f"{what}: the storage is full ({cause}). Free some space and run the command again."
        )
    if "Credentials" in type(error).__name__ or (code and isinstance(error, PermissionError)):
        return DistcapError(
            f"{what}: access is denied ({cause}). Check the credentials in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY or run.output_options, and the bucket's policy."
        )
    if isinstance(error, PermissionError) or number == errno.EROFS:
        return DistcapError(
            f"{what}: not permitted ({cause}). Check the folder's permissions, or choose another."
        )
    if isinstance(error, NotADirectoryError):
        return DistcapError(f"{what}: a file stands where a folder should be. Check the path.")
    return FailureError(f"{what}: {cause}. Check the storage and its options, and run the command again.")
