"""Compares the files that a plan pins with those that are there today."""

import contextlib
import logging
import os
import re

from distcap.data.sources.files import content_digest
from distcap.data.sources.listing import FoundFile, list_entry
from distcap.data.sources.opening import local_path
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Source, SourceFile
from distcap.job.quantities import first_few
from distcap.job.schema import Job

_log = logging.getLogger(__name__)

_NAMED = 5
_MD5 = re.compile(r'"?[0-9a-f]{32}"?')


def changed_files(job: Job, source: Source, *, is_given: bool, remote: bool) -> list[str]:
    """Their names. A job that is not given, but read from an output, may be another folder's than ours."""
    if source.repository:
        return []  # A commit does not change.
    listed = {file.location: file for file in _listed(job, remote=True)} if remote else {}
    changed: list[str] = []
    doubtful: list[str] = []
    for file in source.files:
        location = source.folders[file.folder] + file.name
        if os.path.isabs(location):
            is_settled = not is_given and os.path.exists(location)
            now = _local_file(location if is_settled else local_path(location, job.data.source))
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


def _local_file(path: str) -> FoundFile | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return FoundFile(path, status.st_size, str(status.st_mtime_ns))


def _has_changed(file: SourceFile, now: FoundFile) -> bool | None:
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
    planned = {local_path(location, job.data.source) for location in locations if os.path.isabs(location)}
    new = [file.location for file in _listed(job, remote=False) if file.size and file.location not in planned]
    if new:
        _log.warning(
            "data.source now also names %s, which the job was planned without. For that, choose a new output",
            first_few(new, _NAMED),
        )


def _listed(job: Job, *, remote: bool) -> list[FoundFile]:
    """What can be listed at the first try. The rest counts as gone."""
    job = job.model_copy(update={"run": job.run.model_copy(update={"retry_seconds": 0})})
    found = []
    for given in job.data.source:
        if ("://" in given.removeprefix("file://")) == remote:
            with contextlib.suppress(DistcapError):
                found += list_entry(given, job)
    return found
