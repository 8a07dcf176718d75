"""Tokenises a lane's documents in batches that start small, so that a small budget wastes little."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chats import ChatTemplate
from distcap.data.stream.documents import RECORD_BYTES, Document, DropReason, LaneEntry, bad_row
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
    if tokenizer is None:
        yield from entries
        return
    encode = {"ids": _of_ids, "chat": _of_chats}.get(kind, _of_texts)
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


def _of_ids(docs: list[Document], job: Job, tokenizer: Tokenizer) -> list[Document | DropReason]:
    return [doc.with_content(doc.content, 0) for doc in docs]  # They stand for no known text.


def _of_texts(docs: list[Document], job: Job, tokenizer: Tokenizer) -> list[Document | DropReason]:
    return list(map(_with_ids, docs, tokenizer.encode([doc.content for doc in docs])))


def _of_chats(docs: list[Document], job: Job, tokenizer: Tokenizer) -> list[Document | DropReason]:
    template = ChatTemplate(tokenizer.loaded, job.tokens.chat)
    rendered = [_rendered(doc, template, job) for doc in docs]
    texts = ["" if isinstance(item, str) else item.content for item in rendered]
    needs_turns = RowSelection(job.capture.positions).needs_turns
    encodings: list[Any] = (tokenizer.encode_with_offsets if needs_turns else tokenizer.encode)(texts)
    results: list[Document | DropReason] = []
    for doc, item, encoded in zip(docs, rendered, encodings, strict=True):
        if isinstance(item, str):
            results.append(item)
        elif needs_turns:
            mask = template.assistant_mask(doc.content, item.content, encoded.offsets)
            results.append(_with_ids(item, encoded.ids, mask))
        else:
            results.append(_with_ids(item, encoded))
    return results


def _rendered(doc: Document, template: ChatTemplate, job: Job) -> Document | DropReason:
    try:
        text = template.render(doc.content)
        return doc.with_content(text, len(text.encode()))
    except (Malformed, UnicodeEncodeError) as problem:
        return bad_row(doc.origin(), problem, job)


def _with_ids(
    doc: Document, ids: list[int], assistant: NDArray[np.bool_] | None = None
) -> Document | DropReason:
    return doc.with_content(np.fromiter(ids, np.int32, len(ids)), doc.size, assistant) if ids else "empty"
