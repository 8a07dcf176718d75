"""Forms sequences from tokenised documents: by packing, truncating or chunking."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.data.stream.documents import Reason
from distcap.data.stream.shuffle import FIRST_WINDOW, Entry, Window
from distcap.data.stream.tokenising import Tokenised
from distcap.errors import DistcapError
from distcap.store.data_plan import TokenPlan

Stream = Iterator[tuple[Entry, Tokenised | Reason]]


class Span(NamedTuple):
    source: Tokenised
    offset: int
    start: int
    end: int


class Cut(NamedTuple):
    tokens: NDArray[np.int32]
    spans: list[Span]


@dataclass(slots=True)
class LaneState:
    """Where one split of a lane stands after a sequence. Its fields, in order, are the cursor."""

    window: Window = FIRST_WINDOW
    place: int = 0
    """The window's first entry that is not used up."""
    offset: int = 0
    """That document's first token that is in no sequence yet."""
    separate: bool = False
    """A separator is due before that document."""
    at_end: bool = False
    ordinal: int = 0
    tokens: int = 0
    finished_docs: int = 0
    """Those that gave a sequence and are used up: what `max_docs` counts."""
    stored_docs: int = 0
    last_stored: Any = None
    """The last document with a token in a stored sequence, so that one that runs on is counted once."""
    truncated: int = 0
    source_bytes: int = 0
    dropped: dict[str, int] = field(default_factory=dict)

    def drop(self, reason: Reason) -> None:
        self.dropped = self.dropped | {reason: self.dropped.get(reason, 0) + 1}  # Cursors share the old one.

    def enter(self, entry: Entry) -> None:
        self.window, self.place = entry.window, entry.place

    def leave(self, entry: Entry) -> None:
        self.window, self.place, self.offset, self.at_end = entry.window, entry.place + 1, 0, entry.is_last


def _documents(stream: Stream, state: LaneState, max_docs: int | None) -> Iterator[tuple[Entry, Tokenised]]:
    while max_docs is None or state.finished_docs < max_docs:
        entry, item = next(stream, (None, None))
        if entry is None or item is None:
            state.at_end = True
            return
        if isinstance(item, str):
            state.drop(item)
            state.leave(entry)
        else:
            state.enter(entry)
            yield entry, item


def form(
    stream: Stream, plan: TokenPlan, min_length: int, state: LaneState, max_docs: int | None
) -> Iterator[Cut]:
    """At each yield, `state` is the place from which the later sequences follow."""
    documents = _documents(stream, state, max_docs)
    if plan.mode == "pack":
        return _pack(documents, plan, state)
    return (_chunk if plan.mode == "chunk" else _truncate)(documents, plan, min_length, state)


def _pack(documents: Iterator[tuple[Entry, Tokenised]], plan: TokenPlan, state: LaneState) -> Iterator[Cut]:
    length, separator = plan.length, plan.separator
    bos = plan.prefix[0] if plan.prefix else None
    tokens, filled = np.empty(length, np.int32), 0
    spans: list[Span] = []
    for entry, doc in documents:
        ids, is_finished = doc.ids, False
        while not is_finished:
            offset = state.offset
            separate = state.separate and ids[0] != separator
            if filled == 0 and bos is not None and (separator if separate else ids[offset]) != bos:
                tokens[0], filled = bos, 1
            if separate and separator is not None:
                tokens[filled], filled = separator, filled + 1
            state.separate = False
            if count := min(length - filled, len(ids) - offset):
                tokens[filled : filled + count] = ids[offset : offset + count]
                spans.append(Span(doc, offset, filled, filled + count))
                filled, state.offset = filled + count, offset + count
            if is_finished := state.offset == len(ids):
                state.separate = separator is not None and bool(ids[-1] != separator)
                state.finished_docs += 1
                state.leave(entry)
            if filled == length:
                yield Cut(tokens, spans)
                tokens, filled, spans = np.empty(length, np.int32), 0, []
    if spans:
        yield Cut(tokens[:filled].copy(), spans)


def _framed(doc: Tokenised, plan: TokenPlan, offset: int) -> Cut:
    """As much as fits from an offset, between the special tokens that the document does not bring itself."""
    rest, prefix, suffix = doc.ids[offset:], plan.prefix, plan.suffix
    if prefix and rest[: len(prefix)].tolist() == prefix:
        prefix = []
    if suffix and len(prefix) + len(rest) <= plan.length and rest[-len(suffix) :].tolist() == suffix:
        suffix = []
    body = rest[: plan.length - len(prefix) - len(suffix)]
    start, end = len(prefix), len(prefix) + len(body)
    tokens = np.empty(end + len(suffix), np.int32)
    tokens[start:end] = body
    if prefix or suffix:
        tokens[:start], tokens[end:] = prefix, suffix
    return Cut(tokens, [Span(doc, offset, start, end)])


def _used(cut: Cut) -> int:
    span = cut.spans[0]
    return span.offset + span.end - span.start


def _chunk(
    documents: Iterator[tuple[Entry, Tokenised]], plan: TokenPlan, min_length: int, state: LaneState
) -> Iterator[Cut]:
    for entry, doc in documents:
        is_finished = False
        while not is_finished:
            cut = _framed(doc, plan, state.offset)
            is_kept = len(cut.tokens) >= min_length
            gave_a_sequence = is_kept or state.offset > 0
            state.offset = _used(cut)
            if is_finished := state.offset == len(doc.ids):
                state.finished_docs += gave_a_sequence
                state.leave(entry)
            if is_kept:
                yield cut
            else:
                state.drop("short")


def _truncate(
    documents: Iterator[tuple[Entry, Tokenised]], plan: TokenPlan, min_length: int, state: LaneState
) -> Iterator[Cut]:
    for entry, doc in documents:
        state.leave(entry)
        cut = _framed(doc, plan, 0)
        if _used(cut) < len(doc.ids):
            if plan.overflow == "error":
                raise DistcapError(
                    f"{doc.doc.origin()}: its {len(doc.ids):,} tokens do not fit a sequence of "
                    f"{plan.length:,}. Raise tokens.length, or set tokens.overflow to keep_end, "
                    "keep_start or drop."
                )
            if plan.overflow == "drop":
                state.drop("too_long")
                continue
            state.truncated += 1
            if plan.overflow == "keep_end":
                suffix = 0 if doc.ids[-len(plan.suffix) :].tolist() == plan.suffix else len(plan.suffix)
                cut = _framed(doc, plan, len(doc.ids) - (plan.length - len(plan.prefix) - suffix))
        elif len(cut.tokens) < min_length:
            state.drop("short")
            continue
        state.finished_docs += 1
        yield cut
