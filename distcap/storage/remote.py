"""A folder on any fsspec filesystem. It cannot promise that only one of two racing publishers wins."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, cast

from fsspec import AbstractFileSystem

from distcap.storage.filesystems import filesystem
from distcap.storage.folder import STAGING, Buffer, FileInfo, Folder, StagedFile, T

# Not all that `info` gives, which can hold a time of access or a signed URL.
_VERSION_KEYS = {"etag", "lastmodified", "last_modified", "last-modified", "mtime", "created", "blob_id"}


class RemoteFolder(Folder):
    exclusive = False

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        super().__init__(url, retry_seconds)
        self._url, self._options = url, dict(options)
        fs, root = filesystem(url, options)
        self.root = root.rstrip("/")
        self._by_process: dict[tuple[int, str], Any] = {(os.getpid(), "fs"): fs}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_by_process": {}}

    def _per_process(self, name: str, make: Callable[[], T]) -> T:
        """A client that came through a fork is bound to an event loop that no longer runs."""
        key = os.getpid(), name
        return cast(T, self._by_process.get(key) or self._by_process.setdefault(key, make()))

    @property
    def fs(self) -> Any:
        return self._per_process("fs", lambda: filesystem(self._url, self._options)[0])

    def full(self, path: str) -> str:
        return f"{self.root}/{path}" if path else self.root

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and end <= start:
            return b""
        bounds = {} if (start, end) == (0, None) else {"start": start, "end": end}
        return self.request("reading", path, lambda: self._fetch(self.full(path), bounds))

    def _fetch(self, full_path: str, bounds: Mapping[str, Any]) -> bytes:
        return bytes(self.fs.cat_file(full_path, **bounds))

    def entries(self, path: str, prefix: str = "") -> dict[str, FileInfo]:
        self.fs.invalidate_cache()
        try:
            listing = self.request("listing", path, lambda: self.fs.ls(self.full(path), detail=True))
        except FileNotFoundError:
            return {}
        named = {info["name"].rstrip("/").rpartition("/")[2]: info for info in listing}
        return {
            name: FileInfo(i["size"] or 0, _modified(i))
            for name, i in named.items()
            if name.startswith(prefix)
        }

    def exists(self, path: str) -> bool:
        self.fs.invalidate_cache()
        try:
            # Not fs.exists, which answers False to any error.
            self.request("reading", path, lambda: self.fs.info(self.full(path)))
        except FileNotFoundError:
            return False
        return True

    def version(self, path: str) -> str:
        """Changes when the file is written anew, even with equal bytes, as far as the filesystem tells."""
        self.fs.invalidate_cache()
        info = self.request("reading", path, lambda: self.fs.info(self.full(path)))
        return " ".join(str(info[key]) for key in sorted(info) if key.lower() in _VERSION_KEYS)

    def stage(self, path: str, expected_bytes: int) -> StagedFile:
        return _StagedCopy(self, path)

    def replace(self, path: str, content: bytes) -> None:
        self.make_parent(path)
        self.request("writing", path, lambda: self.fs.pipe_file(self.full(path), content))

    def remove(self, path: str) -> None:
        self.before_writing()
        with contextlib.suppress(FileNotFoundError):
            self.request("removing", path, lambda: self.fs.rm_file(self.full(path)))

    def remove_tree(self, path: str) -> None:
        # Not fs.rm, which would read a `*` or `[` in the output's name as a glob.
        for file in self.request("listing", path, lambda: self.fs.find(self.full(path))):
            self.remove(file.removeprefix(f"{self.root}/"))
        with contextlib.suppress(OSError):
            self.fs.rmdir(self.full(path))

    def move(self, path: str, target: str) -> None:
        self.make_parent(target)
        ends = self.full(path), self.full(target)
        if type(self.fs).mv is AbstractFileSystem.mv:
            # That one only copies and removes, and would read a `*` or `[` in the output's name as a glob.
            self.request("writing", target, lambda: self.fs.cp_file(*ends))
            self.remove(path)
        else:
            self.request("writing", target, lambda: self.fs.mv(*ends))

    def make_parent(self, path: str) -> None:
        self.before_writing()  # Every write begins here.
        parent = self.full(path).rpartition("/")[0]
        self.request("writing", path, lambda: self.fs.makedirs(parent, exist_ok=True))


def _modified(info: Mapping[str, Any]) -> float:
    when = info.get("mtime") or info.get("last_modified") or info.get("created")
    if isinstance(when, datetime):
        return when.timestamp()
    return float(when) if isinstance(when, int | float) else 0.0


class _StagedCopy(StagedFile):
    """Gathered in a local file, so that a failed upload can be repeated, then sent under a hidden name."""

    def __init__(self, folder: RemoteFolder, path: str) -> None:
        self._folder, self._path = folder, path
        self._hidden = f"{STAGING}/{uuid.uuid4().hex}-{path.rpartition('/')[2]}.part"
        self._file = tempfile.NamedTemporaryFile(prefix="distcap-")  # noqa: SIM115

    def write(self, buffers: Sequence[Buffer]) -> None:
        with self._folder.explaining("staging", self._path):
            self._file.writelines(buffers)

    def sync(self) -> None:
        folder = self._folder
        with folder.explaining("staging", self._path):
            self._file.flush()
        folder.make_parent(self._hidden)
        folder.request(
            "writing", self._path, lambda: folder.fs.put_file(self._file.name, folder.full(self._hidden))
        )

    def publish(self) -> bool:
        if self._folder.exists(self._path):
            return False
        try:
            self._folder.move(self._hidden, self._path)
        except FileNotFoundError as error:
            raise self._folder.staging_removed(self._path) from error
        return True

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()
            self._folder.fs.rm_file(self._folder.full(self._hidden))
