"""Tokenises a lane's documents in batches that start small, so that a small budget wastes little."""

import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chat.messages import Chat
from distcap.data.stream.documents import RECORD_BYTES, Document, DropReason, LaneEntry, bad_row
from distcap.data.stream.long_texts import LONG_TEXT, TextWindow, windows
from distcap.data.stream.tokenizer import Tokenizer
from distcap.format.plan.data_plan import Kind
from distcap.format.row_selection import RowSelection
from distcap.job.schema import Job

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
    encode = _of_chats if kind == "chat" else _of_texts
    target = _FIRST_BATCH
    while batch := _take(entries, target):
        docs = [entry.item for entry in batch if not isinstance(entry.item, str)]
        encoded = iter(encode(docs, job, tokenizer) if docs else [])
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


def _of_texts(docs: list[Document], job: Job, tokenizer: Tokenizer) -> list[Document | DropReason]:
    encoded = tokenizer.encode(["" if _is_long(doc) else doc.content for doc in docs])
    return [
        _of_long_text(doc, tokenizer) if _is_long(doc) else _with_ids(doc, ids)
        for doc, ids in zip(docs, encoded, strict=True)
    ]


def _is_long(doc: Document) -> bool:
    return len(doc.content) > LONG_TEXT


def _of_long_text(
    doc: Document, tokenizer: Tokenizer, spans: list[tuple[int, int]] | None = None
) -> Document | DropReason:
    ids, mask = array.array("i"), bytearray()  # These grow in place, where joining arrays would copy them.
    for window in windows(doc.content, lambda text: tokenizer.encode([text])[0], doc.origin()):
        ids.extend(window.ids[window.first : window.stop])
        if spans is not None:
            mask += _window_mask(doc.content, window, spans, tokenizer).tobytes()
    assistant = None if spans is None else np.frombuffer(mask, bool)
    return doc.with_content(np.frombuffer(ids, np.int32), doc.size, assistant) if ids else "empty"


def _window_mask(
    text: str, window: TextWindow, spans: list[tuple[int, int]], tokenizer: Tokenizer
) -> NDArray[np.bool_]:
    (encoding,) = tokenizer.encode_with_offsets([text[window.start : window.end]])
    shifted = [(start - window.start, end - window.start) for start, end in spans]
    return _overlapping(encoding.offsets[window.first : window.stop], shifted)


def _overlapping(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> NDArray[np.bool_]:
    """Which tokens, given by their characters' bounds, overlap one of the spans."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, end in spans:
        mask |= (ends > start) & (starts < end)
    return mask


def _of_chats(docs: list[Document], job: Job, tokenizer: Tokenizer) -> list[Document | DropReason]:
    rendered = [_rendered(doc, tokenizer, job) for doc in docs]
    sound = [item for item in rendered if not isinstance(item, str)]
    if RowSelection(job.capture.positions).needs_turns:
        encoded = _with_turns(sound, tokenizer)
    else:
        encoded = iter(_of_texts([doc for _, doc in sound], job, tokenizer) if sound else [])
    return [item if isinstance(item, str) else next(encoded) for item in rendered]


def _rendered(doc: Document, tokenizer: Tokenizer, job: Job) -> tuple[Chat, Document] | DropReason:
    try:
        chat, text = tokenizer.chats.fit(doc.content, doc.origin())
        return chat, doc.with_content(text, len(text.encode()))
    except (Malformed, UnicodeEncodeError, RecursionError) as problem:
        return bad_row(doc.origin(), problem, job)


def _with_turns(chats: list[tuple[Chat, Document]], tokenizer: Tokenizer) -> Iterator[Document | DropReason]:
    template = tokenizer.chats.template
    encodings = tokenizer.encode_with_offsets(["" if _is_long(doc) else doc.content for _, doc in chats])
    for (chat, doc), encoding in zip(chats, encodings, strict=True):
        if _is_long(doc):
            yield _of_long_text(doc, tokenizer, template.assistant_spans(chat, doc.content))
        elif template.has_marks(chat):
            yield _with_ids(doc, encoding.ids, template.marked_tokens(chat))
        else:
            spans = template.assistant_spans(chat, doc.content)
            yield _with_ids(doc, encoding.ids, _overlapping(encoding.offsets, spans))


def _with_ids(
    doc: Document, ids: list[int], assistant: NDArray[np.bool_] | None = None
) -> Document | DropReason:
    return doc.with_content(np.fromiter(ids, np.int32, len(ids)), doc.size, assistant) if ids else "empty"
