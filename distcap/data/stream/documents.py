"""Turns records into documents, or into the reason why they are dropped."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.columns import MISSING, as_json, as_text, listed_columns, value_of
from distcap.data.formats.reader import Fields, Malformed, PieceReader, ReadOptions
from distcap.data.stream.chats import as_messages, chat_from_turns
from distcap.data.stream.state import LanePosition, WindowStart
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import Kind, TokenPlan
from distcap.format.shard.sample import DocSpan
from distcap.job.schema import Job

DropReason = str
"""Why a record was dropped, as the manifest counts it."""

RECORD_BYTES = 200
"""What a record weighs beyond its own bytes, so that a window or a batch of tiny ones is bounded too."""

_IDS = re.compile(r"\[?\s*-?\d{1,18}([\s,]+-?\d{1,18})*+[\s,]*\]?", re.ASCII)


@dataclass(slots=True)
class Document:
    content: Any
    """Text, a list of messages, token ids or an array."""
    size: int
    """The bytes that the content stands for."""
    columns: dict[str, Any]
    file: str
    byte: int
    row: int
    line: int
    assistant: NDArray[np.bool_] | None = None
    """Which token ids are the assistant's, where the job asks."""

    def with_content(self, content: Any, size: int, assistant: NDArray[np.bool_] | None = None) -> "Document":
        return Document(content, size, self.columns, self.file, self.byte, self.row, self.line, assistant)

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


def read_options(job: Job, column: str | None) -> ReadOptions:
    turns = tuple(name for name in (job.tokens.chat.user, job.tokens.chat.assistant) if name)
    return ReadOptions(job.data, job.seed, turns or ((column,) if column else ()), from_chat_keys=bool(turns))


def bad_row(origin: str, problem: object, job: Job) -> DropReason:
    if job.data.on_bad_row == "skip":
        return "malformed"
    raise DistcapError(f"{origin}: {problem}. Mend it, or set data.on_bad_row=skip.")


class RecordParser:
    """Applies the job's filters to each record, and checks that the rest hold documents of the job's kind."""

    def __init__(self, job: Job, kind: Kind, column: str | None, tokens: TokenPlan | None) -> None:
        self.options = read_options(job, column)
        if tokens:
            room = tokens.length - len(tokens.prefix) - len(tokens.suffix)
            self.options = replace(self.options, sequence_ids=room)
        self._job = job
        self._vocab_size = tokens.vocab_size if tokens else 0
        self._where = [(name, frozenset(values)) for name, values in job.data.where.items()]
        self._keep = job.data.keep
        self._limit = job.data.max_doc_bytes
        contents = {"text": self._text, "chat": self._chat, "ids": self._ids, "bytes": self._chunk}
        self._content: Callable[[Any, Fields, int], tuple[Any, int]] = contents.get(kind, self._array)

    def parse(self, fields: Fields | str, size: int, reader: PieceReader) -> Document | DropReason:
        try:
            if isinstance(fields, str):
                raise Malformed(fields)
            for name, values in self._where:
                if not _is_among(value_of(fields, name), values):
                    return "filtered"
            value = self._value(fields, self.options.needed[0])
            if value is None:
                return "null"
            content, size = self._content(value, fields, size)
            if content is None:
                return "empty"
            if size > self._limit:
                raise Malformed(self.options.too_large)
        except Malformed as problem:
            return bad_row(origin_of(reader), problem, self._job)
        columns = {name: _kept(value_of(fields, name)) for name in self._keep}
        file = reader.file.name
        return Document(content, size, columns, file, reader.byte, reader.row - 1, reader.first_line)

    @staticmethod
    def _value(fields: Fields, name: str) -> Any:
        value = value_of(fields, name)
        if value is MISSING:
            raise Malformed(f"no column {name!r}, only {listed_columns(fields) or 'an empty record'}")
        return value

    def _text(self, value: Any, fields: Fields, size: int) -> tuple[str | None, int]:
        text = value if type(value) is str else _scalar_text(value)
        if not text or text.isspace():
            return None, 0
        try:
            return text, len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:
            raise Malformed("the text holds half of a surrogate pair, which is no character") from None

    def _chunk(self, value: Any, fields: Fields, size: int) -> tuple[str, int]:
        return value, size

    def _chat(self, value: Any, fields: Fields, size: int) -> tuple[Any, int]:
        chat = self._job.tokens.chat
        if self.options.from_chat_keys:
            cells = [self._value(fields, name) for name in self.options.needed]
            turns = [None if cell is None else self._text(cell, fields, size)[0] for cell in cells]
            messages = chat_from_turns([turn for turn in turns if turn], chat) if all(turns) else []
        else:
            messages = as_messages(value, chat)
        return messages or None, sum(len(str(message.get("content", ""))) for message in messages)

    def _ids(self, value: Any, fields: Fields, size: int) -> tuple[NDArray[np.int32] | None, int]:
        if isinstance(value, str | int) and not isinstance(value, bool):
            text = str(value).strip()
            if text not in ("", "[]") and not _IDS.fullmatch(text):
                raise Malformed(f"{text[:40]!r} is not a list of token ids")
            value = [int(word) for word in text.strip("[]").replace(",", " ").split()]
        ids = _numbers(value)
        if ids.size == 0:
            return None, 0
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise Malformed("not a flat list of token ids; other numbers need data.kind=arrays")
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise Malformed(f"token id {outside} is outside the vocabulary (0 to {self._vocab_size - 1})")
        return ids.astype(np.int32), ids.size * 4

    def _array(self, value: Any, fields: Fields, size: int) -> tuple[NDArray[Any] | None, int]:
        array = _numbers(value)
        if _has_no_number_type(value) and array.dtype == np.float64:
            array = array.astype(np.float32)
        # A copy in this machine's byte order, which torch needs, that keeps no larger buffer alive.
        return array.astype(array.dtype.newbyteorder("="), order="C") if array.size else None, array.nbytes


def _has_no_number_type(value: Any) -> bool:
    """JSON has no type for its numbers; models take float32."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def _numbers(value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Malformed("its lists differ in length, so they form no array") from None
    if array.dtype.kind not in "biufc":
        raise Malformed("the column holds something other than numbers")
    return array


def _scalar_text(value: Any) -> str:
    if isinstance(value, list | dict | np.ndarray):
        raise Malformed(f"the column holds {'an object' if isinstance(value, dict) else 'a list'}, not text")
    try:
        return value.decode() if isinstance(value, bytes) else as_text(value)
    except UnicodeDecodeError:
        raise Malformed("the column holds bytes that are not UTF-8 text") from None


def _is_among(value: Any, texts: frozenset[str]) -> bool:
    text = as_text(value)
    if text.lower() in ("true", "false"):
        return text.lower() in map(str.lower, texts)
    return text in texts


def _kept(value: Any) -> Any:
    return None if value is MISSING else as_json(value)
