"""Works out from a source's first records which column holds the documents, and of what kind they are."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcap.data.formats.columns import (
    MISSING,
    USUAL_NAMES,
    add_templates,
    listed_columns,
    matching,
    no_such_column,
    plain_name,
    source_columns,
    template_inputs,
    value_of,
)
from distcap.data.formats.reader import MEDIA_COLUMNS, PLAIN_COLUMN, Fields, Malformed, ReadOptions, warn_once
from distcap.data.formats.registry import open_piece
from distcap.data.plan.conflicts import given_keys
from distcap.data.plan.media import media_column
from distcap.data.sources.listed_files import ListedFile
from distcap.data.sources.listing import shown
from distcap.data.sources.opening import SourceFiles
from distcap.data.stream.cells.saved_lists import parsed, spells_ids, starts_a_list
from distcap.data.stream.chat.messages import is_chat
from distcap.data.stream.documents import bad_row, document_columns, origin_of, read_options
from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import Kind, Piece
from distcap.job.schema import Job

_FIRST_RECORDS = 200
_FIRST_BYTES = 32_000
_ID_NAMES = ("input_ids", "tokens", "ids")
_NUMBER = re.compile(r"\s*[-+]?([\d.]+(e[-+]?\d+)?|nan|inf(inity)?)\s*", re.I)
_SPELT_CHAT = re.compile(r"""\W*(\w+\W+)?\[\W*\{\W*(role|from|content)\\*["']\s*:""")
_AS_TEXT = "To take it as text in any case, make a column of it in data.templates."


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
    system = job.tokens.chat.system
    options = read_options(job, data.column, (system,) if system else ())
    records = list(_first_records(files, options, job))
    if not records:
        raise DistcapError(
            f"data.source: {shown(data)} is empty, or has no sound record. Name another source."
        )
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    for name in (*options.needed, *options.marking, *source_columns(data.templates, data.templates)):
        if all(value_of(fields, name) is MISSING for fields in records):
            raise no_such_column(name, names, options, shown(data))
    for fields in records:
        with contextlib.suppress(Malformed):  # The parser tells of it, with the record's place.
            add_templates(fields, data.templates)
    names = list(dict.fromkeys([*names, *data.templates]))
    if system in names:
        warn_once(
            f"tokens.chat.system is the prompt's text, so the model is given the word {system!r}, and not "
            f"that column of {shown(data)}. For a prompt of its own, give each conversation a system message."
        )
    column = None if options.from_chat_keys else data.column or _default_column(names, records, job)
    if not data.keeps_all and (unused := _unused_templates(job, document_columns(job, column))):
        raise DistcapError(
            f"nothing uses the column {unused[0]!r}",
            key="data.templates",
            remedy="Name it in data.column, data.keep, data.where or tokens.chat, or remove it.",
        )
    if column is None:
        return None, "chat"
    if data.kind != "auto":
        return column, data.kind
    if matching(column, data.templates):
        return column, "text"
    return column, _kind_of_column(column, [value_of(fields, column) for fields in records], shown(data))


def _kind_of_column(column: str, values: list[Any], source: str) -> Kind:
    kind: Kind = next(filter(None, map(_kind, values)), "text")
    if kind == "chat" and not any(map(is_chat, values)):
        raise DistcapError(
            f"data.column: in {source}, {column!r} holds lists of objects that are not messages (each "
            "with role and content, or from and value). If they are the records, save them as JSONL or as "
            "the file's top-level array."
        )
    if kind != "text":
        return kind
    texts = [value for value in values if isinstance(value, str) and value.strip() not in ("", "[]")]
    return _kind_of_texts(column, texts, source)


def _kind_of_texts(column: str, texts: list[str], source: str) -> Kind:
    """By most of them: one `[1]` among prose is prose, and one bad row among lists is a bad row."""

    def are_most(count: int) -> bool:
        return 2 * count > len(texts)

    lists = list(filter(starts_a_list, texts))
    is_named_ids = bool(matching(column, _ID_NAMES)) or plain_name(column).endswith(
        ("input_ids", "token_ids")
    )
    if are_most(sum(map(spells_ids, texts if is_named_ids else lists))) and not all(map(str.isdigit, texts)):
        if not is_named_ids:
            warn_once(
                f"{source}: {column!r} holds lists of integers, which are read as token ids. {_AS_TEXT}"
            )
        return "ids"
    values = list(map(parsed, lists))
    chats = sum(map(is_chat, values))
    if chats and (are_most(len(lists)) or is_chat(parsed(texts[0]))):
        return "chat"
    if chats or are_most(sum(isinstance(value, list) for value in values)):
        what = "some conversations among other text" if chats else "lists of neither messages nor token ids"
        warn_once(f"{source}: {column!r} holds {what}, which are tokenised as they are spelt.")
    elif are_most(sum(bool(_SPELT_CHAT.match(text[:100])) for text in texts)):
        warn_once(f"{source}: {column!r} holds wrapped or cut conversations, tokenised as they are spelt.")
    elif are_most(sum(spells_ids(text) and len(text.split(maxsplit=2)) > 2 for text in texts)):
        warn_once(f"{source}: {column!r} holds integers, read as text. For token ids, set data.kind=ids.")
    return "text"


def _kind(value: Any) -> Kind | None:
    if isinstance(value, str):
        return "text" if value.strip() else None
    if not isinstance(value, list | np.ndarray) or not len(value):
        return None
    return "chat" if isinstance(value[0], dict) else "text" if isinstance(value[0], str) else "ids"


def _unused_templates(job: Job, columns: tuple[str, ...] = ()) -> list[str]:
    """Those that no key and no later template names."""
    used, unused = [*columns, *job.data.labels, *JobRows.of(job).columns], []
    for name, template in reversed(job.data.templates.items()):
        unused += [] if matching(name, used) else [name]
        used += template_inputs(template)
    return unused


def _template_column(job: Job, usual: list[str]) -> str | None:
    """The one template that has no other use, unless it may be a label beside a column of documents."""
    data, unused = job.data, _unused_templates(job)
    inputs = source_columns(data.templates, data.templates)
    may_be_a_label = data.keeps_all and any(not matching(name, inputs) for name in usual)
    return unused[0] if len(unused) == 1 and not may_be_a_label else None


def _default_column(names: list[str], records: list[Fields], job: Job) -> str:
    def holds_documents(name: str) -> bool:
        values = [fields.get(name) for fields in records]
        if job.data.kind == "arrays":
            return any(_kind(value) == "ids" for value in values)
        return any(
            _kind(value) and not (isinstance(value, str) and _NUMBER.fullmatch(value)) for value in values
        )

    labels = {matching(name, names) for name in (*job.data.labels, *JobRows.of(job).columns)} | {"__key__"}
    usual = [name for usual in USUAL_NAMES if (name := matching(usual, names))]
    is_listed = any(isinstance(value, ListedFile) for value in records[0].values())
    if not is_listed and (made := _template_column(job, usual)):
        return made
    if job.data.kind in MEDIA_COLUMNS:
        return media_column(job, names, records)
    if job.data.kind == "ids":
        usual = [name for name in usual if matching(name, _ID_NAMES)] or usual
    if job.data.kind != "arrays" and usual and (len(usual) == 1 or matching(usual[0], ["text"])):
        if JobRows.of(job).needs_turns or "chat" in given_keys(job.tokens):
            return next((name for name in usual if is_chat(parsed(records[0].get(name)))), usual[0])
        return usual[0]
    for candidates in (names, [name for name in names if name not in labels and holds_documents(name)]):
        if len(candidates) == 1:
            return candidates[0]
    raise DistcapError(
        f"data.column: {shown(job.data)} has the columns {listed_columns(names)}, and it is not clear which "
        "holds the documents. Name one in data.column."
    )
