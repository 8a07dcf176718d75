"""Turns records into documents, or into the reason why they are dropped."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.columns import (
    MISSING,
    add_templates,
    as_json,
    as_text,
    check_depth,
    listed_columns,
    plain_name,
    source_columns,
    value_of,
    without_columns,
)
from distcap.data.formats.reader import MEDIA_COLUMNS, Fields, Malformed, PieceReader, ReadOptions, warn_once
from distcap.data.stream.cells.media import holds_bytes, media_file
from distcap.data.stream.cells.saved_lists import ids_from_text
from distcap.data.stream.cells.values import as_mask, as_numbers, has_no_number_type, is_among, scalar_text
from distcap.data.stream.chat.messages import Chat, as_messages, chat_from_turns, objects_in, with_media
from distcap.data.stream.marks import target_of
from distcap.data.stream.state import LanePosition, WindowStart
from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import Kind, TokenPlan
from distcap.format.shard.sample import DocSpan
from distcap.job.schema import Job

DropReason = str
"""Why a record was dropped, as the manifest counts it."""

RECORD_BYTES = 200
"""What a record weighs beyond its own bytes, so that a window or a batch of tiny ones is bounded too."""

_UNREAD_BYTES = 4096
"""What a file that is only named counts as, in windows and estimates."""
_TOOLS = "tools"
_ATTACHMENTS = {f"{name}{s}": f"<{name}>" for name in ("image", "audio", "video") for s in ("", "s")}
"""Columns beside a conversation, and what stands for them in its text, as in LLaVA's data."""
_NOTHING = ("null", "", "[]")
_IDS_IN_A_NAME = re.compile(r"(input_|token_)?ids|tokens")
_OTHER_MASKS = ("attention_mask", "attn_mask", "input_mask", "padding_mask", "mask", "attention_masks")


@dataclass(slots=True)
class Document:
    content: Any
    """Text, a `Chat`, token ids, an array or a `MediaFile`."""
    size: int
    """The bytes that the content stands for."""
    columns: dict[str, Any]
    file: str
    byte: int
    row: int
    line: int
    marks: dict[str, Any] = field(default_factory=dict)
    """Where the job's positions ask: what the columns say to look for, and later a flag for each token."""

    def with_content(self, content: Any, size: int, marks: dict[str, Any] | None = None) -> "Document":
        marks = self.marks if marks is None else marks
        return Document(content, size, self.columns, self.file, self.byte, self.row, self.line, marks)

    def origin(self) -> str:
        return _origin(self.file, self.byte, self.row, self.line)

    def span(self, offset: int, start: int, end: int) -> DocSpan:
        """Its tokens from `offset` on lie at `start:end` of a sequence."""
        return {
            "file": self.file,
            "byte": self.byte,
            "row": self.row,
            "offset": offset,
            "start": start,
            "end": end,
            "columns": self.columns,
        }


@dataclass(slots=True)
class LaneEntry:
    """A document or a dropped record, and its place in the lane."""

    window: WindowStart
    number: int
    is_last: bool
    item: Document | DropReason

    def at(self, offset: int) -> LanePosition:
        return LanePosition(self.window, self.number, offset)

    def after(self, separator_due: bool = False) -> LanePosition:
        return LanePosition(self.window, self.number + 1, 0, separator_due, self.is_last)


def _origin(file: str, byte: int, row: int, line: int) -> str:
    return f"{file}, {f'line {line}' if line else f'row {row}'}{f' after byte {byte}' if byte else ''}"


def origin_of(reader: PieceReader) -> str:
    """For messages: where the record that was read last is."""
    return _origin(reader.file.location, reader.byte, reader.row - 1, reader.first_line)


def document_columns(job: Job, column: str | None) -> tuple[str, ...]:
    turns = tuple(name for name in (job.tokens.chat.user, job.tokens.chat.assistant) if name)
    return turns or ((column,) if column else ())


def read_options(
    job: Job, column: str | None, optional: tuple[str, ...] = (), *, verbatim: bool = False
) -> ReadOptions:
    needed = tuple(source_columns(document_columns(job, column), job.data.templates))
    marking = tuple(source_columns(JobRows.of(job).columns, job.data.templates))
    from_chat_keys = bool(job.tokens.chat.user)
    return ReadOptions(
        job.data, job.seed, needed, from_chat_keys, optional=optional, verbatim=verbatim, marking=marking
    )


def _own_mask(column: str) -> str:
    """The mask that a tokenizer returns beside these ids: `chosen_attention_mask` for `chosen_input_ids`."""
    name, found = _IDS_IN_A_NAME.subn("attention_mask", plain_name(column), count=1)
    return name if found else "attention_mask"


def bad_row(origin: str, problem: object, job: Job) -> DropReason:
    if job.data.on_bad_row == "skip":
        return "malformed"
    raise DistcapError(f"{origin}: {problem}. Mend it, or set data.on_bad_row=skip.")


class RecordParser:
    """Applies the job's filters to each record, and checks that the rest hold documents of the job's kind."""

    def __init__(self, job: Job, kind: Kind, column: str | None, tokens: TokenPlan | None) -> None:
        self._job, self._columns = job, document_columns(job, column)
        self._verbatim = tokens is not None and tokens.reading == 1
        self._masks: tuple[str, ...] = ()
        if kind == "ids" and not self._verbatim:
            self._masks = (_own_mask(column or ""), *_OTHER_MASKS)
        self._reads_tools = kind == "chat" and not self._verbatim and _TOOLS not in job.tokens.chat.kwargs
        self._attachments = _ATTACHMENTS if kind == "chat" and not self._verbatim else {}
        optional = (*([_TOOLS] if self._reads_tools else self._masks), *self._attachments)
        self.options = read_options(job, column, optional, verbatim=self._verbatim)
        if tokens:
            room = tokens.length - len(tokens.prefix) - len(tokens.suffix) - job.new_tokens
            self.options = replace(self.options, sequence_ids=room)
        self._vocab_size = tokens.vocab_size if tokens else 0
        self._where = [(name, frozenset(values)) for name, values in job.data.where.items()]
        self._keep = [name for name in job.data.keep if name in job.data.labels]
        self._keeps_all = job.data.keeps_all
        self._marking = {mark: rows.columns for mark, rows in JobRows.of(job).marks.items() if rows.columns}
        self._limit = job.data.max_doc_bytes
        contents = {"text": self._text, "chat": self._chat, "ids": self._ids, "bytes": self._chunk}
        contents |= dict.fromkeys(MEDIA_COLUMNS, self._media)
        self._is_media = kind in MEDIA_COLUMNS
        self._content: Callable[[Any, Fields, int], tuple[Any, int]] = contents.get(kind, self._array)

    def parse(self, fields: Fields | str, size: int, reader: PieceReader) -> Document | DropReason:
        """`fields` gains the columns of `data.templates`."""
        self._location = reader.file.location
        try:
            if isinstance(fields, str):
                raise Malformed(fields)
            if self._job.data.templates:
                add_templates(fields, self._job.data.templates)
            for name, values in self._where:
                if not is_among(value_of(fields, name), values):
                    return "filtered"
            value = self._value(fields, self._columns[0])
            if value is None:
                return "null"
            content, size = self._content(value, fields, size)
            if content is None:
                return "empty"
            if size > self._limit:
                raise Malformed(self.options.too_large)
            columns = self._kept(fields)
            marks = {
                mark: target_of([(name, self._value(fields, name)) for name in names], content)
                for mark, names in self._marking.items()
            }
        except Malformed as problem:
            return bad_row(origin_of(reader), problem, self._job)
        except RecursionError:
            return bad_row(origin_of(reader), "a value is nested too deeply", self._job)
        file = reader.file.name
        return Document(content, size, columns, file, reader.byte, reader.row - 1, reader.first_line, marks)

    def _kept(self, fields: Fields) -> dict[str, Any]:
        values = without_columns(fields, (*self._columns, *self._masks[:1])) if self._keeps_all else {}
        if self._is_media:  # A mask or a second image is no label.
            values = {name: value for name, value in values.items() if not holds_bytes(value)}
        for name in self._keep:
            values[name] = value_of(fields, name)
        if not self._verbatim:
            for name, value in values.items():
                check_depth(name, value)
        return {name: None if value is MISSING else as_json(value) for name, value in values.items()}

    def _value(self, fields: Fields, name: str) -> Any:
        value = value_of(fields, name)
        if value is MISSING:
            inputs = source_columns([name], self._job.data.templates)
            name = next((column for column in inputs if value_of(fields, column) is MISSING), name)
            present = listed_columns(column for column in fields if fields[column] is not MISSING)
            raise Malformed(f"no column {name!r}, only {present or 'an empty record'}")
        return value

    def _text(self, value: Any, fields: Fields, size: int) -> tuple[str | None, int]:
        text = value if type(value) is str else scalar_text(value)
        if not text or text.isspace():
            return None, 0
        try:
            return text, len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:
            raise Malformed("the text holds half of a surrogate pair, which is no character") from None

    def _media(self, value: Any, fields: Fields, size: int) -> tuple[Any, int]:
        file = media_file(value, self._location)
        if file is None or isinstance(file.content, bytes):
            return file, file.size if file else 0
        return file, min(_UNREAD_BYTES, self._limit)

    def _chunk(self, value: Any, fields: Fields, size: int) -> tuple[str, int]:
        return value, size

    def _chat(self, value: Any, fields: Fields, size: int) -> tuple[Any, int]:
        chat = self._job.tokens.chat
        if self.options.from_chat_keys:
            cells = [self._value(fields, name) for name in self._columns]
            turns = [None if cell is None else self._text(cell, fields, size)[0] for cell in cells]
            messages = chat_from_turns([turn for turn in turns if turn], chat) if all(turns) else []
        else:
            messages = as_messages(value, chat, verbatim=self._verbatim)
        texts = [str(message.get("content", "")) for message in messages]
        for name, placeholder in self._attachments.items():
            if any(placeholder in text for text in texts) and as_text(value_of(fields, name)) not in _NOTHING:
                raise with_media(f"{placeholder} for its column {name!r}")
        size = sum(map(len, texts))
        return Chat(messages, self._tools(fields), self._verbatim) if messages else None, size

    def _tools(self, fields: Fields) -> list[Any] | None:
        if not self._reads_tools or (value := value_of(fields, _TOOLS)) is MISSING:
            return None
        if (tools := objects_in(value)) is None:
            warn_once(
                f"{self._location}: the column 'tools' holds something other than a list of objects, which "
                "does not reach the chat template."
            )
        return tools or None

    def _unpadded(self, ids: NDArray[Any], fields: Fields) -> NDArray[Any]:
        for name in self._masks:
            if (value := value_of(fields, name)) is MISSING or value is None:
                continue
            mask = as_mask(value)
            fits = mask is not None and mask.shape == ids.shape
            if name == self._masks[0] and not fits:
                raise Malformed(f"{name!r} is not a list of {len(ids):,} numbers, one for each id")
            # Another name may stand for a loss mask, which leaves out words that the model must still see.
            if mask is not None and fits and (name == self._masks[0] or len(np.unique(ids[~mask])) <= 1):
                return ids[mask]
            warn_once(
                f"{self._location}: the column {name!r} does not mark padding alone, so it is not applied. "
                f"To leave out the ids at its zeros, name it {self._masks[0]!r}."
            )
        return ids

    def _ids(self, value: Any, fields: Fields, size: int) -> tuple[NDArray[np.int32] | None, int]:
        if isinstance(value, str | int) and not isinstance(value, bool):
            value = ids_from_text(str(value), unwrap=not self._verbatim)
        ids = as_numbers(value)
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise Malformed("not a flat list of token ids; other numbers need data.kind=arrays")
        if ids.size == 0 or (ids := self._unpadded(ids, fields)).size == 0:
            return None, 0
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise Malformed(f"token id {outside} is outside the vocabulary (0 to {self._vocab_size - 1})")
        return ids.astype(np.int32), ids.size * 4

    def _array(self, value: Any, fields: Fields, size: int) -> tuple[NDArray[Any] | None, int]:
        array = as_numbers(value)
        if has_no_number_type(value) and array.dtype == np.float64:
            array = array.astype(np.float32)
        # A copy in this machine's byte order, which torch needs, that keeps no larger buffer alive.
        return array.astype(array.dtype.newbyteorder("="), order="C") if array.size else None, array.nbytes
