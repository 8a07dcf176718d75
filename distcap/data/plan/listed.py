"""Pins a source of images or sound files as listings, one for each lane, that no rank has to make again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from distcap.data.plan import partition
from distcap.data.plan.metadata import FileColumns, wants_columns
from distcap.data.sources.listed_files import ListedFile, Listing
from distcap.data.sources.listing import (
    DIGESTED_BYTES,
    FoundFile,
    common_folder,
    digest_of,
    find_source,
    host_of,
    is_on_the_hub,
    named_twice,
    refuse_hub_keys,
    shown,
)
from distcap.data.sources.media_files import MediaFiles, folder_of
from distcap.data.sources.names import format_of, media_kind_of
from distcap.data.stream.shuffle import INTERLEAVE
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan, Lane, Piece, Source, SourceFile
from distcap.hashing import hashes
from distcap.job.schema import Job
from distcap.job.secrets import redacted

_FILES_A_LANE = 2048
_DIGESTED_FILES = 20_000
_WHOLE_LANE = 2**40


def find_media_source(job: Job) -> Source:
    """Of a job whose `data.kind` is settled: its files if it has any of that kind, or else its tables."""
    data = job.data
    if data.format != "auto":
        return find_source(job)
    if len(data.source) == 1 and is_on_the_hub(data.source[0], data):
        return _from_the_hub(job, find_source(job))
    refuse_hub_keys(data)
    entries = [MediaFiles(given, job) for given in data.source]
    if not any(entry.folders for entry in entries):
        return find_source(job)
    for given, entry in zip(data.source, entries, strict=True):
        if not entry.folders:
            raise DistcapError(
                f"{redacted(given)} names no {'image' if data.kind == 'images' else 'sound file'}",
                key="data.source",
                remedy="Check the path. Files and tables can be joined only in data.mix.",
            )
        entry.warn_of_left_out()
    found = [table for entry in entries for table in entry.metadata()] if wants_columns(job) else []
    hosts: dict[str, list[str]] = {}
    for folder in (folder for entry in entries for folder in entry.folders):
        hosts.setdefault(host_of(folder), []).append(folder)
    folders = [common_folder(group) for group in hosts.values()]
    tables = []
    for table in dict.fromkeys(found):
        folders += [] if (folder := folder_of(table.location)) in folders else [folder]
        tables.append(
            SourceFile(
                name=table.location.removeprefix(folder),
                folder=folders.index(folder),
                format=format_of(table.location, data) or "csv",
                size=table.size,
                version=table.version,
                digest=None if host_of(folder) else digest_of(table.location),
            )
        )
    count = sum(count for entry in entries for count in entry.folders.values())
    whole_folders = {folder for entry in entries if entry.is_a_folder for folder in entry.folders}
    is_small = count <= _DIGESTED_FILES and sum(file.size for e in entries for file in e) <= DIGESTED_BYTES
    numbers = {host: number for number, host in enumerate(hosts)}

    def listed(file: FoundFile) -> ListedFile:
        number = numbers[host := host_of(file.location)]
        digest = digest_of(file.location) if is_small and not host else None
        return ListedFile(file.location[len(folders[number]) :], number, file.size, file.version, digest, {})

    source = Source(folders=folders, metadata=tables)
    return _with_listings(job, source, map(listed, _once_each(entries)), count, whole_folders)


def _from_the_hub(job: Job, source: Source) -> Source:
    files = [file for file in source.files if media_kind_of(file.name) == job.data.kind]
    if not files:
        return source.model_copy(update={"metadata": []})
    folders = {folder_of(file.name) for file in files}
    tables = [
        table
        for table in source.metadata
        if wants_columns(job) and any(folder.startswith(folder_of(table.name)) for folder in folders)
    ]
    listed = (ListedFile(file.name, 0, file.size, None, None, {}) for file in files)
    return _with_listings(job, source.model_copy(update={"metadata": tables}), listed, len(files), set())


def _once_each(entries: Sequence[MediaFiles]) -> Iterator[FoundFile]:
    seen: set[str] = set()
    entries_in = Counter(folder for entry in entries for folder in entry.folders)
    for entry in entries:
        for file in entry:
            if len(entries) > 1 and entries_in[folder_of(file.location)] > 1:
                if file.location in seen:
                    raise named_twice(file.location)
                seen.add(file.location)
            yield file


def _with_listings(
    job: Job, source: Source, files: Iterable[ListedFile], count: int, whole_folders: set[str]
) -> Source:
    """Shuffled, each listing is a uniform sample of the files. Otherwise they follow each other."""
    data = job.data
    if data.column:
        raise DistcapError(
            f"{shown(data)} names files, which are the documents themselves",
            key="data.column",
            remedy="Remove it, or name a table in data.source.",
        )
    wanted = min(partition.MAX_LANES, count // _FILES_A_LANE) if data.lanes == "auto" else data.lanes
    listings = [Listing() for _ in range(max(1, min(wanted, count)))]
    places = np.argsort(hashes(count, job.seed, "files")) if data.shuffle else np.arange(count)
    columns = FileColumns(job, source.model_copy(update={"files": source.metadata}))
    for file, lane in zip(files, places * len(listings) // count, strict=True):
        file.columns.update(columns.of(source.folders[file.folder] + file.name))
        listings[lane].add(file)
    columns.warn_of_unmatched(whole_folders)
    return source.model_copy(update={"files": [listing.finish() for listing in listings]})


def lay_out_listings(job: Job, plan: DataPlan) -> DataPlan:
    """A lane is one listing, shuffled whole. A small budget opens few lanes, or unshuffled the first."""
    shuffle, files = job.data.shuffle, plan.source.files
    lanes = [
        Lane(
            pieces=[Piece(index, file.size)], size=file.count, wave=index // INTERLEAVE if shuffle else index
        )
        for index, file in enumerate(files)
    ]
    depth = 10**6 if not shuffle else 10**6 // 2 if job.data.lanes == "auto" else 0
    window = _WHOLE_LANE if shuffle else partition.WINDOW
    return plan.model_copy(update={"lanes": lanes, "wave_depth": depth, "window": window})
