"""Works out from a source's first records which column holds the documents, and of what kind they are."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcap.data.formats.columns import (
    MISSING,
    USUAL_NAMES,
    listed_columns,
    matching,
    no_such_column,
    value_of,
)
from distcap.data.formats.reader import PLAIN_COLUMN, Fields, ReadOptions
from distcap.data.formats.registry import open_piece
from distcap.data.plan.conflicts import given_keys
from distcap.data.sources.listing import shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.chats import is_chat
from distcap.data.stream.documents import bad_row, origin_of, read_options
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Kind, Piece
from distcap.format.row_selection import RowSelection
from distcap.job.schema import Job

_FIRST_RECORDS = 200
_FIRST_BYTES = 32_000


def _first_records(files: SourceFiles, options: ReadOptions, job: Job) -> Iterator[Fields]:
    """The first sound records, of the first file that has any."""
    for index, file in enumerate(files.source.files):
        reader = open_piece(files, Piece(index, file.size), options)
        count = size = 0
        with contextlib.closing(reader.file):
            for fields, record_size in reader.records():
                if isinstance(fields, str):
                    bad_row(origin_of(reader), fields, job)
                    continue
                yield fields
                count, size = count + 1, size + record_size
                if count >= _FIRST_RECORDS or size >= _FIRST_BYTES:
                    break
        if count:
            return


def find_column(job: Job, files: SourceFiles) -> tuple[str | None, Kind]:
    data = job.data
    if data.kind == "bytes":
        return PLAIN_COLUMN, "bytes"
    options = read_options(job, data.column)
    records = list(_first_records(files, options, job))
    if not records:
        raise DistcapError(
            f"data.source: {shown(data)} is empty, or has no sound record. Name another source."
        )
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    for name in options.needed:
        if all(value_of(fields, name) is MISSING for fields in records):
            raise no_such_column(name, names, options, shown(data))
    if options.from_chat_keys:
        return None, "chat"
    column = data.column or _default_column(names, records, job)
    if data.kind != "auto":
        return column, data.kind
    is_table = files.source.files[0].format in ("csv", "tsv")
    values = [value_of(fields, column) for fields in records]
    kind: Kind = next(filter(None, (_kind(value, is_table) for value in values)), "text")
    if kind == "chat" and not is_table and not any(map(is_chat, values)):
        raise DistcapError(
            f"data.column: in {shown(data)}, {column!r} holds lists of objects that are not messages (each "
            "with role and content, or from and value). If they are the records, save them as JSONL or as "
            "the file's top-level array."
        )
    return column, kind


def _kind(value: Any, is_cell: bool = False) -> Kind | None:
    if is_cell and isinstance(value, str) and value.startswith("[{"):
        with contextlib.suppress(ValueError, RecursionError):
            return "chat" if is_chat(json.loads(value)) else "text"
    if isinstance(value, str):
        return "text" if value.strip() else None
    if not isinstance(value, list | np.ndarray) or not len(value):
        return None
    return "chat" if isinstance(value[0], dict) else "text" if isinstance(value[0], str) else "ids"


def _default_column(names: list[str], records: list[Fields], job: Job) -> str:
    def holds_documents(name: str) -> bool:
        values = [fields.get(name) for fields in records]
        if job.data.kind == "arrays":
            return any(_kind(value) == "ids" for value in values)
        return any(_kind(value) and not re.fullmatch(r"[-+]?[\d.]+", str(value)[:100]) for value in values)

    labels = {matching(name, names) for name in (*job.data.keep, *job.data.where)}
    usual = [name for usual in USUAL_NAMES if (name := matching(usual, names))]
    if job.data.kind == "ids":
        usual = [name for name in usual if matching(name, ("input_ids", "tokens", "ids"))] or usual
    if job.data.kind != "arrays" and usual and (len(usual) == 1 or matching(usual[0], ["text"])):
        if RowSelection(job.capture.positions).needs_turns or "chat" in given_keys(job.tokens):
            return next((name for name in usual if _kind(records[0].get(name)) == "chat"), usual[0])
        return usual[0]
    for candidates in (names, [name for name in names if name not in labels and holds_documents(name)]):
        if len(candidates) == 1:
            return candidates[0]
    raise DistcapError(
        f"data.column: {shown(job.data)} has the columns {listed_columns(names)}, and it is not clear which "
        "holds the documents. Name one in data.column."
    )
