"""Opens the files that a plan pins, with the credentials of the live job."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distcap.data.sources.demo import DEMO, DemoFile
from distcap.data.sources.files import LocalFile, RangeFile
from distcap.format.plan.data_plan import Source, SourceFile
from distcap.job.schema import Job
from distcap.job.secrets import redacted

_HOST = re.compile(r"[^/]*://[^/]*")
_CACHED_FILES = 32


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def local_path(planned: str, entries: Sequence[str]) -> str:
    """Where a planned file is today, if the folder that `data.source` is relative to has moved.

    A plan does not say which folder that was, so the longest end of the path that is found here decides.
    """
    roots = _roots(tuple(entries), os.getcwd(), os.path.expanduser("~"))
    path = Path(planned)
    if not any(root in roots for root in (path, *path.parents)) or not path.exists():
        for start, base in itertools.product(range(1, len(path.parts)), sorted(set(roots.values()) - {""})):
            moved = Path(base, *path.parts[start:])
            if any(roots.get(root) == base for root in (moved, *moved.parents)) and moved.is_file():
                return str(moved)
    return planned


@functools.lru_cache(4)
def _roots(entries: tuple[str, ...], here: str, home: str) -> dict[Path, str]:
    """Each local entry up to its first wildcard, and the folder that it is relative to, if any."""
    roots = {}
    for entry in (entry.removeprefix("file://") for entry in entries):
        if "://" not in entry:
            start = home if entry.startswith("~") else here
            parts = itertools.takewhile(lambda part: not glob.has_magic(part), Path(entry).parts)
            root = os.path.abspath(os.path.expanduser(Path(*parts)))
            roots[Path(root)] = "" if os.path.isabs(entry) else os.path.commonpath([start, root])
    return roots


class SourceFiles:
    def __init__(self, job: Job, source: Source) -> None:
        self.source = source
        self.job = job
        self._live = {redacted(given): given for given in job.data.source if "://" in given}
        self._caches: Callable[[int], dict[str, Any]] = functools.lru_cache(_CACHED_FILES)(lambda index: {})

    def open(self, index: int) -> RangeFile:
        file = self.open_file(self.source.files[index])
        file.cache = self._caches(index)
        return file

    def open_file(self, file: SourceFile) -> RangeFile:
        return self.open_at(self.source.folders[file.folder] + file.name, file)

    def open_at(self, location: str, file: SourceFile) -> RangeFile:
        run = self.job.run
        # aiohttp and the Hub's client take time to import, and most sources need neither.
        if self.source.repository:
            from distcap.data.sources.hub import HubFile

            return HubFile(self.source, file, run)
        if location == DEMO:
            return DemoFile(file)
        if "://" not in location:
            return LocalFile(local_path(location, self.job.data.source), file, run.retry_seconds)
        if is_web(location):
            from distcap.data.sources.web import WebFile

            return WebFile(self.with_credentials(location), file, run)
        from distcap.data.sources.remote import RemoteFile

        return RemoteFile(self.with_credentials(location), file, run)

    def with_credentials(self, location: str) -> str:
        if location in self._live:
            return self._live[location]
        for given in self._live.values():
            host = _HOST.match(given)
            public = redacted(host[0]) + "/" if host else None
            if host and public and location.startswith(public):
                return f"{host[0]}/{location.removeprefix(public)}"
        return location
