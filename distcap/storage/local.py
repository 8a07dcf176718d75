"""A folder on a POSIX filesystem, where a hard link publishes a file. fsspec's own exclusive create races."""

import contextlib
import errno
import functools
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path

from distcap.errors import DistcapError
from distcap.storage.folder import STAGING, Buffer, FileInfo, Folder, StagedFile

_log = logging.getLogger(__name__)
_CACHED_BYTES = 16 * 2**20
_MAX_BUFFERS = 512  # Below every system's IOV_MAX.
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EMLINK, errno.EXDEV)


class LocalFolder(Folder):
    requests_at_once = 1

    def __init__(self, url: str, root: str, retry_seconds: float) -> None:
        super().__init__(url, retry_seconds)
        self.root = Path(root)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        def action() -> bytes:
            with open(f"{self.root}/{path}", "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(start)
                return file.read(max(0, min(size, size if end is None else end) - start))

        return self.request("reading", path, action)

    def names(self, path: str) -> list[str]:
        try:
            return self.request("listing", path, lambda: os.listdir(self.root / path))
        except FileNotFoundError:
            return []

    def entries(self, path: str, prefix: str = "") -> dict[str, FileInfo]:
        def action() -> dict[str, FileInfo]:
            found = {}
            for name in self.names(path):
                if name.startswith(prefix):
                    with contextlib.suppress(FileNotFoundError):
                        stat = os.stat(f"{self.root}/{path}/{name}")
                        found[name] = FileInfo(stat.st_size, stat.st_mtime)
            return found

        return self.request("listing", path, action)

    def exists(self, path: str) -> bool:
        return self.request("reading", path, (self.root / path).exists)

    def stage(self, path: str, expected_bytes: int) -> "_LocalStagedFile":
        self.before_writing()
        return self.request("writing", path, lambda: _LocalStagedFile(self, path))

    def replace(self, path: str, content: bytes) -> None:
        def publish(staged: StagedFile) -> None:
            assert isinstance(staged, _LocalStagedFile)
            try:
                self.move(f"{STAGING}/{staged.temporary.name}", path)
            except FileNotFoundError as error:
                raise self.staging_removed(path) from error

        self.write_whole(path, content, publish)

    def remove(self, path: str) -> None:
        self.before_writing()
        self.request("removing", path, lambda: (self.root / path).unlink(missing_ok=True))

    def remove_tree(self, path: str) -> None:
        self.before_writing()
        with contextlib.suppress(FileNotFoundError):
            self.request("removing", path, lambda: shutil.rmtree(self.root / path))

    def move(self, path: str, target: str) -> None:
        def action() -> None:
            (self.root / target).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.root / path, self.root / target)

        self.before_writing()
        self.request("writing", target, action)

    def free_bytes(self) -> int | None:
        nearest = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        usage = shutil.disk_usage(nearest)
        # Some network filesystems report no size at all.
        return usage.free if usage.total else None


class _LocalStagedFile(StagedFile):
    """Writes are never retried: the kernel reports lost bytes once, and a second fsync would succeed."""

    def __init__(self, folder: LocalFolder, path: str) -> None:
        self._folder, self._path = folder, path
        self._target = folder.root / path
        self._cached = 0
        self.temporary = folder.root / STAGING / f"{uuid.uuid4().hex}-{self._target.name}.part"
        self.temporary.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(self.temporary, "xb", buffering=0)  # noqa: SIM115
        self._in_use = threading.Lock()  # A descriptor closed in mid-write could be reused for another file.

    def write(self, buffers: Sequence[Buffer]) -> None:
        pending = [buffer for buffer in reversed(buffers) if len(buffer)]
        with self._in_use, self._folder.explaining("writing", self._path):
            while pending:
                written = os.writev(self._file.fileno(), pending[: -_MAX_BUFFERS - 1 : -1])
                self._cached += written
                while pending and written >= len(pending[-1]):
                    written -= len(pending.pop())
                if written:
                    pending[-1] = memoryview(pending[-1])[written:]
            if self._cached >= _CACHED_BYTES:
                self._cached = 0
                self._release_cache()

    def _release_cache(self) -> None:
        """Starts the write-back and frees the pages that are done, or terabytes would evict all else."""
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        with self._in_use, self._folder.explaining("writing", self._path):
            os.fsync(self._file.fileno())
            if self._file.tell() >= _CACHED_BYTES:
                self._release_cache()
            self._file.close()

    def publish(self) -> bool:
        self._folder.before_writing()
        return self._folder.request("publishing", self._path, self._link)

    def _link(self) -> bool:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.temporary, self._target)
        except OSError as error:
            # Also when the job's merge has cleared the staging under a rank that came too late.
            if isinstance(error, FileExistsError) or self._target.exists():
                return False
            if isinstance(error, FileNotFoundError):
                raise self._folder.staging_removed(self._path) from error
            if error.errno not in _UNSUPPORTED:
                raise
            self._rename()
        _sync_folder(self._target.parent)
        return True

    def _rename(self) -> None:
        try:
            os.rename(self.temporary, self._target)
        except FileNotFoundError as error:
            raise self._folder.staging_removed(self._path) from error
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            raise DistcapError(
                f"{self._folder.name} can neither link nor rename a file, so no shard could appear whole",
                remedy="If it is a mounted bucket, give the bucket's URL as the output.",
            ) from error
        _warn_of_no_links(self._folder.name)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.temporary.unlink()
        with self._in_use, contextlib.suppress(OSError):
            self._file.close()


@functools.cache
def _warn_of_no_links(folder: str) -> None:
    _log.warning("%s has no hard links, so two ranks on one share could replace each other's files", folder)


def _sync_folder(folder: Path) -> None:
    """So that after a power cut no tar is there without the receipt that was written before it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
