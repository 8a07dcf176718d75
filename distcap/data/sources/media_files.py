"""Finds the images or sound files that `data.source` names, holding one folder's names at a time."""

import glob
import itertools
import logging
import marshal
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator

from distcap.data.sources.files import unreadable
from distcap.data.sources.listing import FoundFile, local_file, remote_files
from distcap.data.sources.names import (
    METADATA_NAMES,
    extension,
    folders_of_split,
    is_beside_the_data,
    media_kind_of,
    refuse_a_split,
)
from distcap.data.sources.opening import is_web
from distcap.extras import require_extra
from distcap.job.quantities import counted, first_few
from distcap.job.schema import Job
from distcap.job.secrets import redacted
from distcap.storage.filesystems import S3_SCHEMES
from distcap.storage.globs import local_matches

_CHUNK = 4096
_NAMED = 5
# What macOS, Python and Synology's thumbnails leave behind. `__background__` is a label.
_HIDDEN = re.compile(r"/(\.|(__MACOSX|__pycache__|@eaDir)/)")

_log = logging.getLogger(__name__)


class MediaFiles:
    """Those of one entry of `data.source`, sorted by name. It can be iterated over again."""

    def __init__(self, given: str, job: Job) -> None:
        self._job, self._given = job, given.removeprefix("file://")
        self._is_local = "://" not in self._given
        self._root = redacted(self._given).rstrip("/")
        if self._is_local:
            self._root = os.path.abspath(os.path.expanduser(self._given))
        self._chunks: list[bytes] = []
        self._tables: list[FoundFile] = []
        self._other_endings: Counter[str] = Counter()
        self._other_splits: dict[str, int] = {}
        self._repeated: list[str] = []
        self.folders: dict[str, int] = {}
        """How many of the files each holds. Names end with a slash."""
        files = self._of_the_kind()
        while chunk := list(map(tuple, itertools.islice(files, _CHUNK))):
            self._chunks.append(zlib.compress(marshal.dumps(chunk), 1))
        self.is_a_folder = all(folder.startswith(f"{self._root}/") for folder in self.folders)
        if self.folders:
            self._choose_split()

    def __iter__(self) -> Iterator[FoundFile]:
        for chunk in self._chunks:
            for location, size, version in marshal.loads(zlib.decompress(chunk)):
                if folder_of(location) in self.folders:
                    yield FoundFile(location, size, version)

    def warn_of_left_out(self) -> None:
        where, kind = redacted(self._given), "images" if self._job.data.kind == "images" else "sound"
        if endings := self._other_endings:
            found = [f"{count:,} {ending}" for ending, count in endings.most_common()]
            problem = f"{counted(endings.total(), 'file')} not named as {kind} ({first_few(found, _NAMED)})"
            _log.warning("%s: leaving out %s.", where, problem)
        if others := self._other_splits:
            _log.warning(
                "%s: leaving out %s outside the %s split, as in %s. A glob reads all that it matches.",
                *(where, counted(sum(others.values()), "file"), self._job.data.split, next(iter(others))),
            )
        if self._repeated:
            _log.warning(
                "%s: leaving out %s, since a link gives those files another name that came first.",
                *(where, first_few(self._repeated, _NAMED)),
            )

    def metadata(self) -> list[FoundFile]:
        """The tables that lie beside the files, or above them within the folder or glob."""
        if not self.is_a_folder and (os.path.exists(self._root) or not glob.has_magic(self._root)):
            return []
        top = f"{self._root}/" if self.is_a_folder else folder_of(re.split(r"[*?\[]", self._root)[0])
        above = {
            folder[: slash.end()]
            for folder in self.folders
            for slash in re.finditer("/", folder)
            if slash.end() >= len(top)
        }
        if self._is_local:
            paths = [folder + name for folder in sorted(above) for name in METADATA_NAMES]
            return [file for path in paths if os.path.isfile(path) and (file := local_file(path))]
        tables = self._tables
        if not self.is_a_folder and not is_web(self._given):
            tables = sorted(
                remote_files(folder_of(re.split(r"[*?\[]", self._given)[0]) + "**/metadata.*", self._job)
            )
        names = {folder + name for folder in above for name in METADATA_NAMES}
        return [table for table in tables if table.location in names]

    def _of_the_kind(self) -> Iterator[FoundFile]:
        below, kind = f"{self._root}/", self._job.data.kind
        for found in self._everything():
            location = found if isinstance(found, str) else found.location
            if location.startswith(below) and _HIDDEN.search(location, len(below) - 1):
                continue
            if media_kind_of(location) == kind:
                if location.lower().endswith((".heic", ".heif")):
                    require_extra("heic", f"reading {location}")
                if file := local_file(found) if isinstance(found, str) else found:
                    folder = folder_of(location)
                    self.folders[folder] = self.folders.get(folder, 0) + 1
                    yield file
            elif location.rpartition("/")[2] in METADATA_NAMES:
                self._tables += [] if isinstance(found, str) else [found]
            elif not is_beside_the_data(location) and not (self._is_local and os.path.isdir(location)):
                ending = extension(location)
                self._other_endings[f".{ending}" if ending else "with no extension"] += 1

    def _everything(self) -> Iterator[str | FoundFile]:
        if self._is_local:
            root = self._root
            yield from self._below(root, set()) if os.path.isdir(root) else sorted(local_matches(root))
            return
        is_a_folder = False
        if self._given.startswith(S3_SCHEMES) and not media_kind_of(self._given):
            from distcap.data.sources.remote import list_bucket_folder

            for location, size, version in list_bucket_folder(self._given, self._job.run):
                is_a_folder = True
                yield FoundFile(redacted(location), size, version)
        if not is_a_folder:
            yield from sorted(remote_files(self._given, self._job))

    def _below(self, folder: str, visited: set[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in visited:  # Links may form a loop.
            self._repeated.append(folder)
            return
        visited.add(real)
        try:
            with os.scandir(folder) as entries:
                names = sorted(e.name + "/" * e.is_dir() for e in entries if not e.name.startswith("."))
        except OSError as error:
            raise unreadable(folder, error) from None
        for name in names:
            if name.endswith("/"):
                yield from self._below(f"{folder}/{name[:-1]}", visited)
            else:
                yield f"{folder}/{name}"

    def _choose_split(self) -> None:
        split, given = self._job.data.split, redacted(self._given)
        if not self.is_a_folder:
            refuse_a_split(self._job.data, given)
            return
        start = len(self._root) + 1
        chosen = set(folders_of_split([folder[start:] for folder in self.folders], split, given))
        for folder in [folder for folder in self.folders if folder[start:] not in chosen]:
            self._other_splits[folder] = self.folders.pop(folder)


def folder_of(location: str) -> str:
    end = location.find("?") if "?" in location and is_web(location) else -1  # A signature may hold slashes.
    return location[: location.rfind("/", 0, end if end > 0 else None) + 1]
