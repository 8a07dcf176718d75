"""Gives listed files their columns: the folder's name as `label`, and the rows of metadata tables."""

import contextlib
import json
import logging
import posixpath
import unicodedata
from typing import Any

from distcap.data.formats.columns import (
    as_json,
    as_text,
    check_depth,
    column_holding,
    listed_columns,
    matching,
    no_such_column,
    plain_name,
    source_columns,
)
from distcap.data.formats.reader import Fields, Malformed, ReadOptions
from distcap.data.formats.registry import open_piece
from distcap.data.sources.listing import shown
from distcap.data.sources.media_files import folder_of
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.documents import bad_row, origin_of
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Piece, Source
from distcap.job.quantities import counted
from distcap.job.schema import Job

LABEL = "label"

_log = logging.getLogger(__name__)


def wants_columns(job: Job) -> bool:
    return bool(job.data.keep or job.data.where)


class FileColumns:
    """Only those that the job uses, since the plan holds them."""

    def __init__(self, job: Job, tables: Source) -> None:
        self._job, data = job, job.data
        self._named = source_columns((*data.labels, *data.templates), data.templates)
        self._rows: dict[str, str] = {}
        self._is_used: dict[str, bool] = {}
        self._without_a_row: list[str] = []
        self._unmatched = 0
        files = SourceFiles(job, tables)
        for index in range(len(tables.files)):
            self._read(files, index)
        names = [*self._is_used, LABEL]
        for name in self._named:
            if not column_holding(name, names):
                raise no_such_column(name, dict.fromkeys(names), ReadOptions(data, job.seed), shown(data))
        self._nulls = dict.fromkeys(name for name, is_used in self._is_used.items() if is_used)
        self._has_tables = bool(tables.files)
        self._takes_label = not matching(LABEL, self._is_used) and self._uses(LABEL)

    def of(self, location: str) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if self._takes_label:
            columns[LABEL] = folder_of(location)[:-1].rpartition("/")[2]
        if (row := self._rows.pop(_composed(location), None)) is not None:
            return columns | self._nulls | dict(json.loads(row))
        if self._has_tables:
            self._unmatched += 1
            self._without_a_row = self._without_a_row or [location]
        return columns | self._nulls

    def warn_of_unmatched(self, folders: set[str]) -> None:
        """`folders` are those whose files were all taken."""
        if self._unmatched:
            _log.warning(
                "the metadata has no row for %s, such as %s. Their columns are null.",
                counted(self._unmatched, "file"),
                self._without_a_row[0],
            )
        if absent := [location for location in self._rows if folder_of(location) in folders]:
            _log.warning(
                "the metadata names %s that the source lacks, such as %s.",
                counted(len(absent), "file"),
                absent[0],
            )

    def _uses(self, column: str) -> bool:
        roots = [part for name in self._named for part in (name, name.partition(".")[0])]
        return self._job.data.keeps_all or bool(matching(column, roots))

    def _read(self, files: SourceFiles, index: int) -> None:
        table = files.source.files[index]
        folder = folder_of(files.source.folders[table.folder] + table.name)
        data = self._job.data.model_copy(update={"keep": [], "where": {}, "templates": {}})
        reader = open_piece(files, Piece(index, table.size), ReadOptions(data, self._job.seed))
        key = None
        with contextlib.closing(reader.file):
            for fields, _ in reader.records():
                try:
                    if isinstance(fields, str):
                        raise Malformed(fields)
                    key = key or _key(fields, reader.file.location)
                    self._add(folder, fields.pop(key, None), fields)
                except Malformed as problem:
                    bad_row(origin_of(reader), problem, self._job)
                    _log.warning("skipping %s: %s.", origin_of(reader), problem)

    def _add(self, folder: str, name: Any, fields: Fields) -> None:
        if name is None or (isinstance(name, str) and not name.strip()):
            if any(as_text(value) for value in fields.values() if value is not None):
                raise Malformed("it has no file_name")
            return
        name = posixpath.normpath(str(name).strip().replace("\\", "/"))
        while name.startswith("../"):
            folder, name = folder_of(folder[:-1]), name[3:]
        location = _composed(name if name.startswith("/") else folder + name)
        if location in self._rows:
            raise Malformed(f"{name[:200]!r} has a row already")
        row = {}
        for column, value in fields.items():
            if column not in self._is_used:
                self._is_used[column] = bool(column) and self._uses(column)
            if self._is_used[column]:
                check_depth(column, value)
                row[column] = as_json(value)
        self._rows[location] = json.dumps(row)


def _composed(location: str) -> str:
    """macOS may spell a name's accents apart from their letters."""
    return unicodedata.normalize("NFC", location)


def _key(fields: Fields, table: str) -> str:
    names = [name for name in fields if plain_name(name).endswith(("file_name", "filename"))]
    if key := matching("file_name", fields) or (names[0] if len(names) == 1 else None):
        return key
    raise DistcapError(
        f"{table} needs a column file_name, and has {listed_columns(fields)}",
        remedy="Give each row its file's path, relative to that table.",
    )
