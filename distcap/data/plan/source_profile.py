"""Reads a bounded sample of a source, and works out from it which column holds what kind of document."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distcap.data.formats.columns import (
    MISSING,
    USUAL_NAMES,
    as_text,
    listed_columns,
    matching,
    no_such_column,
    value_of,
)
from distcap.data.formats.reader import PLAIN_COLUMN, Fields, ReadOptions
from distcap.data.formats.registry import open_piece, split_files
from distcap.data.plan.conflicts import given_keys
from distcap.data.plan.partition import spread
from distcap.data.sources.listing import shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.chats import is_chat
from distcap.data.stream.documents import Document, Sieve, bad_row, origin_of, read_options
from distcap.data.stream.shuffle import RECORD_BYTES
from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.store.data_plan import Kind, Piece

_GLANCE_RECORDS = 200
_GLANCE_BYTES = 32_000
_PROBES = 16
_SMALLEST_SAMPLE = 1_000_000
_LARGEST_SAMPLE = 16_000_000
_READ_WHOLE_LOCALLY = 8_000_000
_SHOWN_VALUES = 8


@dataclass
class Probe:
    """What the start of one piece holds."""

    piece: Piece
    covered: float = 0
    """The stored bytes that it took."""
    read: int = 0
    """What they weigh in a window."""
    docs: list[Document] = field(default_factory=list)
    is_whole: bool = False


@dataclass
class Survey:
    probes: list[Probe] = field(default_factory=list)
    is_whole: bool = False
    columns: list[str] = field(default_factory=list)
    values: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each column that the job filters by or keeps and that was seen: some of its values."""


def _glance(files: SourceFiles, options: ReadOptions, job: Job) -> Iterator[Fields]:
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
                if count >= _GLANCE_RECORDS or size >= _GLANCE_BYTES:
                    break
        if count:
            return


def find_column(job: Job, files: SourceFiles) -> tuple[str | None, Kind]:
    data = job.data
    if data.kind == "bytes":
        return PLAIN_COLUMN, "bytes"
    options = read_options(job, data.column)
    records = list(_glance(files, options, job))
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
    column = data.column or _obvious(names, records, job)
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


def _obvious(names: list[str], records: list[Fields], job: Job) -> str:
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
        if job.capture.positions == "assistant" or "chat" in given_keys(job.tokens):
            return next((name for name in usual if _kind(records[0].get(name)) == "chat"), usual[0])
        return usual[0]
    for candidates in (names, [name for name in names if name not in labels and holds_documents(name)]):
        if len(candidates) == 1:
            return candidates[0]
    raise DistcapError(
        f"data.column: {shown(job.data)} has the columns {listed_columns(names)}, and it is not clear which "
        "holds the documents. Name one in data.column."
    )


def survey(job: Job, files: SourceFiles, sieve: Sieve) -> Survey:
    """The starts of pieces from all over the source: a tenth of it, within bounds, or all of a small one."""
    source = files.source
    total = sum(file.size for file in source.files)
    is_local = not source.repository and not any("://" in folder for folder in source.folders)
    is_small = total <= (_READ_WHOLE_LOCALLY if is_local else _SMALLEST_SAMPLE)
    room = _LARGEST_SAMPLE * 2 if is_small else max(_SMALLEST_SAMPLE, min(_LARGEST_SAMPLE, total // 16))
    pieces = spread(split_files(files, total if is_small else total // _PROBES, sieve.options), job.seed)
    turn = room // min(_PROBES, len(pieces))
    found = Survey()
    for piece in pieces:
        found.probes.append(_probe(files, piece, sieve, turn, found))
        room -= found.probes[-1].read + RECORD_BYTES
        if room <= 0 or (not is_local and not is_small and len(found.probes) == _PROBES * 4):
            break
    found.is_whole = len(found.probes) == len(pieces) and all(probe.is_whole for probe in found.probes)
    return found


def _probe(files: SourceFiles, piece: Piece, sieve: Sieve, turn: int, found: Survey) -> Probe:
    reader = open_piece(files, piece, sieve.options)
    probe = Probe(piece)
    labels = (*sieve.options.data.keep, *sieve.options.data.where)
    with contextlib.closing(reader.file):
        for fields, size in reader.records():
            item = sieve(fields, size, reader)
            if not isinstance(item, str):
                probe.docs.append(item)
            if not isinstance(fields, str):
                _note_values(fields, labels, found)
            probe.read += size + RECORD_BYTES
            if probe.read >= turn:
                probe.covered = piece.size * min(1.0, reader.progress())
                return probe
    probe.covered, probe.is_whole = piece.size, True
    return probe


def _note_values(fields: Fields, names: tuple[str, ...], found: Survey) -> None:
    if not found.columns:
        found.columns = list(fields)
    for name in names:
        if (
            len(found.values.get(name, ())) < _SHOWN_VALUES
            and (value := value_of(fields, name)) is not MISSING
        ):
            found.values.setdefault(name, {})[as_text(value)[:40]] = None
