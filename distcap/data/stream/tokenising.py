"""Tokenises a lane's documents in batches that start small, so that a small budget wastes little."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.reader import Malformed
from distcap.data.stream.chats import ChatTemplate
from distcap.data.stream.documents import Document, Reason, bad_row
from distcap.data.stream.shuffle import RECORD_BYTES, Entry
from distcap.data.stream.tokenizer import Tokenizer
from distcap.job.schema import Job
from distcap.store.data_plan import Kind

_FIRST_BATCH = 8_000
_LARGEST_BATCH = 1_000_000


class Tokenised(NamedTuple):
    doc: Document
    ids: NDArray[np.int32]
    size: int
    """The bytes of text that the tokens stand for."""
    assistant: NDArray[np.bool_] | None = None


class Encoder:
    def __init__(self, job: Job, kind: Kind, tokenizer: Tokenizer) -> None:
        self._job = job
        self._kind = kind
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.loaded, job.tokens.chat) if kind == "chat" else None
        if kind == "bytes":
            tokenizer.take_text_literally()

    def stream(self, entries: Iterator[Entry]) -> Iterator[tuple[Entry, Tokenised | Reason]]:
        target = _FIRST_BATCH
        while batch := _take(entries, target):
            done = iter(self._encode([entry.item for entry in batch if not isinstance(entry.item, str)]))
            for entry in batch:
                yield entry, entry.item if isinstance(entry.item, str) else next(done)
            target = min(_LARGEST_BATCH, target + target // 2)

    def _encode(self, docs: list[Document]) -> list[Tokenised | Reason]:
        if self._kind == "ids":
            return [Tokenised(doc, doc.content, 0) for doc in docs]
        if self._template is not None:
            return self._chats(docs, self._template)
        encoded = self._tokenizer.encode([doc.content for doc in docs]) if docs else []
        return [_tokenised(doc, ids, doc.size) for doc, ids in zip(docs, encoded, strict=True)]

    def _chats(self, docs: list[Document], template: ChatTemplate) -> list[Tokenised | Reason]:
        rendered = [self._rendered(doc, template) for doc in docs]
        texts = [text or "" for text, _ in rendered]
        wants_turns = self._job.capture.positions == "assistant"
        encode = self._tokenizer.encode_with_offsets if wants_turns else self._tokenizer.encode
        encodings: list[Any] = encode(texts) if texts else []
        results: list[Tokenised | Reason] = []
        for doc, (text, size), encoded in zip(docs, rendered, encodings, strict=True):
            if text is None:
                results.append("malformed")
            elif wants_turns:
                results.append(_tokenised(doc, encoded.ids, size, _assistant(doc, text, encoded, template)))
            else:
                results.append(_tokenised(doc, encoded, size))
        return results

    def _rendered(self, doc: Document, template: ChatTemplate) -> tuple[str | None, int]:
        try:
            text = template.render(doc.content)
            return text, len(text.encode())
        except (Malformed, UnicodeEncodeError) as problem:
            bad_row(doc.origin(), problem, self._job)
            return None, 0


def _take(entries: Iterator[Entry], target: int) -> list[Entry]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += RECORD_BYTES if isinstance(entry.item, str) else entry.item.size + RECORD_BYTES
        if size >= target:
            break
    return batch


def _tokenised(
    doc: Document, ids: list[int], size: int, assistant: NDArray[np.bool_] | None = None
) -> Tokenised | Reason:
    return Tokenised(doc, np.fromiter(ids, np.int32, len(ids)), size, assistant) if ids else "empty"


def _assistant(doc: Document, text: str, encoding: Any, template: ChatTemplate) -> NDArray[np.bool_]:
    if template.has_marks:
        return np.array(template.marked_tokens(doc.content), bool)
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, end in template.assistant_spans(doc.content, text):
        if start < end:
            mask |= (ends > start) & (starts < end)
    return mask
