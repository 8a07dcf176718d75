"""Tokenises a lane's documents in batches that start small, so that a small budget wastes little."""

import array
from collections.abc import Collection, Iterator

import numpy as np

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chat.messages import Chat
from distcap.data.stream.chat.turns import Chars, Turns
from distcap.data.stream.documents import RECORD_BYTES, Document, DropReason, LaneEntry, bad_row
from distcap.data.stream.marks import overlapping, target_chars
from distcap.data.stream.tokens.long_texts import LONG_TEXT, windows
from distcap.data.stream.tokens.tokenizer import Tokenizer
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import Kind
from distcap.format.row_selection import Flags
from distcap.job.schema import Job

_Spans = dict[str, list[Chars]]

_FIRST_BATCH = 8_000
_LARGEST_BATCH = 1_000_000


def tokenised(
    entries: Iterator[LaneEntry], job: Job, kind: Kind, tokenizer: Tokenizer | None
) -> Iterator[LaneEntry]:
    """The same entries, with token ids as each document's content. Arrays have no tokenizer, and pass."""
    if kind == "ids" or tokenizer is None:
        for entry in entries:
            if kind == "ids" and not isinstance(entry.item, str):
                entry.item = entry.item.with_content(entry.item.content, 0)  # They stand for no known text.
            yield entry
        return
    marks = JobRows.of(job).marks
    encode = _of_chats if kind == "chat" else _of_texts
    target = _FIRST_BATCH
    while batch := _take(entries, target):
        docs = [entry.item for entry in batch if not isinstance(entry.item, str)]
        encoded = iter(encode(docs, job, tokenizer, marks) if docs else [])
        for entry in batch:
            entry.item = entry.item if isinstance(entry.item, str) else next(encoded)
            yield entry
        target = min(_LARGEST_BATCH, target + target // 2)


def _take(entries: Iterator[LaneEntry], target: int) -> list[LaneEntry]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += RECORD_BYTES if isinstance(entry.item, str) else entry.item.size + RECORD_BYTES
        if size >= target:
            break
    return batch


def _of_texts(
    docs: list[Document], job: Job, tokenizer: Tokenizer, marks: Collection[str] = ()
) -> list[Document | DropReason]:
    if marks:
        return _with_marks([(doc, target_chars(doc.marks, doc.content, None)) for doc in docs], tokenizer)
    encoded = tokenizer.encode(["" if _is_long(doc) else doc.content for doc in docs])
    return [
        _of_long_text(doc, tokenizer, {}) if _is_long(doc) else _with_ids(doc, ids, {})
        for doc, ids in zip(docs, encoded, strict=True)
    ]


def _with_marks(docs: list[tuple[Document, _Spans]], tokenizer: Tokenizer) -> list[Document | DropReason]:
    encodings = tokenizer.encode_with_offsets(["" if _is_long(doc) else doc.content for doc, _ in docs])
    return [
        _of_long_text(doc, tokenizer, spans)
        if _is_long(doc)
        else _with_ids(doc, encoding.ids, overlapping(encoding, spans))
        for (doc, spans), encoding in zip(docs, encodings, strict=True)
    ]


def _is_long(doc: Document) -> bool:
    return len(doc.content) > LONG_TEXT


def _of_long_text(doc: Document, tokenizer: Tokenizer, spans: _Spans) -> Document | DropReason:
    # These grow in place, where joining arrays would copy them.
    ids, masks = array.array("i"), {mark: bytearray() for mark in spans}
    for window in windows(doc.content, lambda text: tokenizer.encode([text])[0], doc.origin()):
        ids.extend(window.ids[window.first : window.stop])
        if spans:
            (encoding,) = tokenizer.encode_with_offsets([doc.content[window.start : window.end]])
            part = slice(window.first, window.stop)
            for mark, flags in overlapping(encoding, spans, part, window.start).items():
                masks[mark] += flags.tobytes()
    marks = {mark: np.frombuffer(mask, bool) for mark, mask in masks.items()}
    return doc.with_content(np.frombuffer(ids, np.int32), doc.size, marks) if ids else "empty"


def _of_chats(
    docs: list[Document], job: Job, tokenizer: Tokenizer, marks: Collection[str]
) -> list[Document | DropReason]:
    rendered = [_rendered(doc, tokenizer, job, marks) for doc in docs]
    sound = [item for item in rendered if not isinstance(item, str)]
    if marks:
        encoded = iter(_with_marks([(doc, spans) for _, doc, spans in sound], tokenizer))
    else:
        encoded = iter(_of_texts([doc for _, doc, _ in sound], job, tokenizer) if sound else [])
    results = [item if isinstance(item, str) else next(encoded) for item in rendered]
    template = tokenizer.chats.template
    for item, result in zip(rendered, results, strict=True) if "assistant" in marks else ():
        if isinstance(item, str) or isinstance(result, str):
            continue
        if template.has_marks(item[0]) and not _is_long(item[1]):
            result.marks["assistant"] = template.marked_tokens(item[0])
    return results


def _rendered(
    doc: Document, tokenizer: Tokenizer, job: Job, marks: Collection[str]
) -> tuple[Chat, Document, _Spans] | DropReason:
    template = tokenizer.chats.template
    try:
        chat, text = tokenizer.chats.fit(doc.content, doc.origin())
        is_answered = chat.messages[-1]["role"] == "assistant"
        if job.generation is not None and is_answered and job.tokens.chat.generation_prompt == "auto":
            raise Malformed(
                "the chat ends with the assistant's turn, so generation has nothing to answer "
                "(tokens.chat.generation_prompt=true asks for a further turn)"
            )
        turns = Turns(template, chat, text)
        spans = target_chars(doc.marks, text, turns)
        if "user" in marks:
            spans["user"] = turns.words("user")
        if "response" in marks:
            spans["response"] = turns.responses()
        if "assistant" in marks:
            spans["assistant"] = template.assistant_spans(chat, text)
        return chat, doc.with_content(text, len(text.encode())), spans
    except (Malformed, UnicodeEncodeError, RecursionError) as problem:
        return bad_row(doc.origin(), problem, job)


def _with_ids(doc: Document, ids: list[int], marks: dict[str, Flags]) -> Document | DropReason:
    return doc.with_content(np.fromiter(ids, np.int32, len(ids)), doc.size, marks) if ids else "empty"
