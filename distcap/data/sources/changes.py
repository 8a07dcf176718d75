"""Compares the files that a plan pins with those that are there today."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator

from distcap.data.sources.files import content_digest
from distcap.data.sources.listed_files import ListedFile, every_file, is_listed
from distcap.data.sources.listing import FoundFile, list_entry
from distcap.data.sources.media_files import MediaFiles
from distcap.data.sources.names import media_kind_of
from distcap.data.sources.opening import local_path
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Source, SourceFile
from distcap.job.quantities import first_few
from distcap.job.schema import Job, with_data

_log = logging.getLogger(__name__)

_NAMED = 5
_SPOT_CHECKED = 4096  # Of listed files, by each of perhaps a thousand ranks.
_MD5 = re.compile(r'"?[0-9a-f]{32}"?')


def changed_files(job: Job, source: Source, *, is_given: bool, remote: bool) -> list[str]:
    """Their names. A job that is not given, but read from an output, may be another folder's than ours."""
    if source.repository:
        return []  # A commit does not change.
    listed = {file.location: file for file in _listed(job, source, remote=True)} if remote else {}
    today = _todays_paths(job, source)
    changed: list[str] = []
    doubtful: list[str] = []
    for file in itertools.islice(
        every_file(source), _SPOT_CHECKED if is_listed(source) and not remote else None
    ):
        location = source.folders[file.folder] + file.name
        if os.path.isabs(location):
            is_settled = not is_given and os.path.exists(location)
            now = _local_file(location if is_settled else today(file))
        else:
            now = listed.get(location)
        if now is not None and (verdict := _has_changed(file, now)) is not False:
            (changed if verdict else doubtful).append(file.name)
    if doubtful:
        _log.warning(
            "data.source: %s was modified after the job was planned, but has the same size. A source that "
            "is remote or over 256 MB has no digest, so if its content changed, choose a new output",
            first_few(doubtful, _NAMED),
        )
    return changed


def _todays_paths(job: Job, source: Source) -> Callable[[SourceFile | ListedFile], str]:
    """The many files of a listing are taken to have moved with its first."""
    folders = dict(enumerate(source.folders))
    for file in source.files if is_listed(source) else ():
        if (
            os.path.isabs(planned := source.folders[file.folder] + file.name)
            and folders[file.folder] == source.folders[file.folder]
        ):
            folders[file.folder] = local_path(planned, job.data.source).removesuffix(file.name)

    def today(file: SourceFile | ListedFile) -> str:
        if isinstance(file, ListedFile):
            return folders[file.folder] + file.name
        return local_path(source.folders[file.folder] + file.name, job.data.source)

    return today


def _local_file(path: str) -> FoundFile | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return FoundFile(path, status.st_size, str(status.st_mtime_ns))


def _has_changed(file: SourceFile | ListedFile, now: FoundFile) -> bool | None:
    """None if that cannot be told."""
    if now.size != file.size:
        return True
    if not now.version or not file.version or now.version == file.version:
        return False
    if file.digest and os.access(now.location, os.R_OK):
        return content_digest(now.location) != file.digest
    # The ETag of an object that was uploaded in one piece is a digest.
    return True if _MD5.fullmatch(file.version) and _MD5.fullmatch(now.version) else None


def warn_of_new_files(job: Job, source: Source) -> None:
    """Of local ones. A job goes by its plan, and so leaves them out."""
    locations = [source.folders[file.folder] + file.name for file in source.files]
    if source.repository or job.data.bytes.sample_files or not any(map(os.path.isabs, locations)):
        return
    planned = set(map(hash, map(_todays_paths(job, source), every_file(source))))
    found = _listed(job, source, remote=False)
    new = [file.location for file in found if file.size and hash(file.location) not in planned]
    if new:
        _log.warning(
            "data.source now also names %s, which the job was planned without. For that, choose a new output",
            first_few(new, _NAMED),
        )


def _listed(job: Job, source: Source, *, remote: bool) -> Iterator[FoundFile]:
    """What can be listed at the first try. The rest counts as gone."""
    job = job.model_copy(update={"run": job.run.model_copy(update={"retry_seconds": 0})})
    if is_listed(source):
        job = with_data(job, kind=media_kind_of(source.files[0].name) or "images")
    for given in job.data.source:
        if ("://" in given.removeprefix("file://")) == remote:
            with contextlib.suppress(DistcapError):
                if not is_listed(source):
                    yield from list_entry(given, job)
                    continue
                yield from (files := MediaFiles(given, job))
                yield from files.metadata() if source.metadata else ()
