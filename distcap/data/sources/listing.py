"""Resolves `data.source` to a list of pinned files."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from distcap.data.sources.demo import DEMO, demo_source
from distcap.data.sources.files import content_digest, unreadable
from distcap.data.sources.names import (
    data_files,
    extension,
    format_of,
    media_kind_of,
    refuse_a_split,
    refuse_receipts,
)
from distcap.data.sources.opening import is_web
from distcap.errors import DistcapError, suggestion
from distcap.format.plan.data_plan import Source, SourceFile
from distcap.hashing import permutation
from distcap.job.keys.data import DataKeys
from distcap.job.quantities import first_few
from distcap.job.schema import Job
from distcap.job.secrets import redacted
from distcap.storage.globs import local_matches

DIGESTED_BYTES = 256_000_000


class FoundFile(NamedTuple):
    location: str
    size: int
    version: str | None


def find_source(job: Job) -> Source:
    """Each entry's files are sorted by name, and entries keep the order in which they were given."""
    data = job.data
    if len(data.source) == 1 and is_on_the_hub(data.source[0], data):
        from distcap.data.sources.hub import hub_source

        source = hub_source(job)
    else:
        refuse_hub_keys(data)
        source = demo_source() if data.source == [DEMO] else _files_source(job)
    files = _sampled(source.files, job)
    source = source.model_copy(
        update={"files": [file for file in files if file.size or data.text_unit == "file"]}
    )
    if not source.files:
        raise DistcapError(f"data.source: {shown(data)} is empty. Name a source that holds documents.")
    return source


def refuse_hub_keys(data: DataKeys) -> None:
    for key in ("config", "files", "revision"):
        if getattr(data, key):
            raise DistcapError(f"data.{key} is for Hub datasets, and data.source is not one. Remove it.")


def named_twice(location: str) -> DistcapError:
    return DistcapError(f"data.source names {location} twice. Data is never repeated: name it once.")


def shown(data: DataKeys) -> str:
    return redacted(first_few(data.source, 1))


def is_on_the_hub(given: str, data: DataKeys) -> bool:
    if given.startswith("hf://datasets/"):
        return True
    is_an_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given) and given != DEMO
    is_a_file = format_of(given, DataKeys(source=[given])) or extension(given) in ("safetensors", "pt", "bin")
    if not is_an_id or is_a_file or media_kind_of(given) or os.path.exists(given):
        return False
    return bool(data.config or data.files or data.revision) or not os.path.isdir(os.path.dirname(given))


def _files_source(job: Job) -> Source:
    found = [file for given in job.data.source for file in list_entry(given, job)]
    seen: set[str] = set()
    hosts: dict[str, list[str]] = {}
    for file in found:
        if file.location in seen:
            raise named_twice(file.location)
        seen.add(file.location)
        hosts.setdefault(host_of(file.location), []).append(file.location.partition("?")[0])
    folders = {host: common_folder(group) for host, group in hosts.items()}
    is_small = sum(file.size for file in found) <= DIGESTED_BYTES
    files = []
    for file in found:
        host = host_of(file.location)
        files.append(
            SourceFile(
                name=file.location.removeprefix(folders[host]),
                folder=list(folders).index(host),
                format=format_of(file.location, job.data) or "text",
                size=file.size,
                version=file.version,
                digest=digest_of(file.location) if is_small and not host else None,
            )
        )
    return Source(folders=list(folders.values()), files=files)


def common_folder(locations: list[str]) -> str:
    prefix = os.path.commonprefix(locations)  # noqa: RUF071 (commonpath would drop a slash of "s3://")
    return prefix[: prefix.rfind("/") + 1]


def host_of(location: str) -> str:
    return "/".join(location.split("/")[:3]) if "://" in location else ""


def digest_of(path: str) -> str:
    try:
        return content_digest(path)
    except OSError as error:
        raise unreadable(path, error) from None


def list_entry(given: str, job: Job) -> list[FoundFile]:
    given = given.removeprefix("file://")
    is_local = "://" not in given
    root = os.path.abspath(os.path.expanduser(given)) if is_local else redacted(given).rstrip("/")
    found = sorted(_local(root) if is_local else remote_files(given, job))
    if not found:
        raise _missing(given, root)
    if all(file.location.startswith(root + "/") for file in found):
        by_name = {file.location.removeprefix(root + "/"): file for file in found}
        return [by_name[name] for name in data_files(list(by_name), job.data, redacted(given))]
    refuse_a_split(job.data, redacted(given))
    refuse_receipts([file.location for file in found])
    return found


def _missing(given: str, root: str) -> DistcapError:
    folder, name = os.path.split(root)
    near = (
        suggestion(name, os.listdir(folder)) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ""
    )
    problem = (
        "matches no file" if "*" in given else "holds no file" if os.path.isdir(root) else "does not exist"
    )
    return DistcapError(f"data.source: {redacted(given)} {problem}.{near or ' Check the path.'}")


def _local(root: str) -> Iterator[FoundFile]:
    if os.path.isdir(root):
        paths = [os.path.join(folder, name) for folder, _, names in _walk(root) for name in names]
    else:
        paths = local_matches(root)
    for path in paths:
        if file := local_file(path):
            yield file
        elif path == root:
            raise DistcapError(f"data.source: {path} is not a regular file. Save its content to one first.")


def local_file(path: str) -> FoundFile | None:
    """None for a folder, a pipe or a device."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if path.encode(errors="replace").decode() != path:
        raise DistcapError(
            f"data.source: the name {path!a} is not UTF-8, so it cannot be recorded. Rename it."
        )
    return FoundFile(path, status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None


def _walk(root: str) -> Iterator[tuple[str, list[str], list[str]]]:
    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error)

    visited = set()
    for folder, below, names in os.walk(root, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(folder) not in visited  # Links may form a loop.
        visited.add(os.path.realpath(folder))
        below[:] = sorted(name for name in below if is_new and not name.startswith("."))
        if is_new:
            yield folder, below, names


def remote_files(url: str, job: Job) -> Iterator[FoundFile]:
    if is_web(url):
        from distcap.data.sources.web import describe_url

        if "*" in url.partition("?")[0]:
            raise DistcapError(
                f"data.source: HTTP cannot list the files of {redacted(url)}. Give a list of URLs."
            )
        if described := describe_url(url, job.run):
            yield FoundFile(redacted(url), *described)
        return
    from distcap.data.sources.remote import list_remote

    for location, (size, version) in list_remote(url, glob.has_magic(url), job.run).items():
        yield FoundFile(redacted(location), size, version)


def _sampled(files: list[SourceFile], job: Job) -> list[SourceFile]:
    count = job.data.bytes.sample_files
    if count is None:
        return files
    if count > len(files):
        raise DistcapError(
            f"data.bytes.sample_files is {count}, and the source has {len(files)} files. Lower it."
        )
    return [files[index] for index in sorted(permutation(len(files), job.seed, "sample_files")[:count])]
