"""Finds and opens the files that a table's rows name. No plan pins those."""

import os
import posixpath
import re

from distcap.data.sources.files import LocalFile, RangeFile, unreadable
from distcap.data.sources.listing import remote_files
from distcap.data.sources.opening import SourceFiles, is_web
from distcap.format.plan.data_plan import SourceFile

_BUCKETS = ("s3://", "gs://")
_TOP = re.compile(r"hf://datasets/[^/]+/[^/]+/|[^/]*://[^/]*/")


def named_location(path: str, table: str) -> str | None:
    """None where a table may not name it: a remote table is not trusted with this machine or other hosts."""
    path = path.removeprefix("file://")
    if "://" not in table or table.startswith("memory://"):
        if "://" in path:
            return path if path.startswith(_BUCKETS) and "::" not in path else None
        return os.path.abspath(os.path.join("" if "://" in table else os.path.dirname(table), path))
    top = found[0] if (found := _TOP.match(table)) else table
    beside = posixpath.dirname(table.partition("?")[0].removeprefix(top))
    inside = path.removeprefix(top) if path.startswith(top) else posixpath.join(beside, path)
    if "://" in inside or "::" in inside or (inside := posixpath.normpath(inside)).startswith(("/", "../")):
        return None
    return top + inside


def open_named(files: SourceFiles, location: str) -> RangeFile | None:
    """None if there is no such file."""
    job, source = files.job, files.source
    if "://" not in location:
        if not os.path.isfile(location):
            return None
        try:
            status = os.stat(location)
        except OSError as error:
            raise unreadable(location, error) from None
        return LocalFile(location, _file(location, status.st_size), job.run.retry_seconds)
    if source.repository:
        from distcap.data.sources.hub import open_hub_file

        return open_hub_file(source, location.removeprefix(f"hf://datasets/{source.repository}/"), job.run)
    url = files.with_credentials(location)
    if is_web(url) and "*" in url:
        return None
    found = [file for file in remote_files(url, job) if file.location == location]
    return files.open_at(location, _file(location, found[0].size)) if found else None


def _file(name: str, size: int) -> SourceFile:
    return SourceFile(name=name, format="bytes", size=size)
