"""Finishes a sequence as a sample: its positions, its JSON, its counts and its cursor."""

import dataclasses
import gzip
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.stream.documents import Document
from distcap.data.stream.sequences import Cut, LaneState
from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.store.data_plan import LaneCounts, TokenPlan
from distcap.store.sample import Cursor, DocSpan, Sample, SampleJson, origin_among

_STATE: Callable[[LaneState], tuple[Any, ...]] = operator.attrgetter(
    *(field.name for field in dataclasses.fields(LaneState))
)


def cursor_at(state: LaneState) -> Cursor:
    return {"lane": list(_STATE(state))}


def state_at(cursor: Cursor | None) -> LaneState:
    return LaneState(*cursor["lane"]) if cursor else LaneState()


def counts_at(state: LaneState, in_docs: bool, seven_bit: bool) -> LaneCounts:
    return LaneCounts(
        docs=state.stored_docs,
        dropped=dict(sorted(state.dropped.items())),
        truncated=state.truncated,
        source_bytes=state.source_bytes,
        lost_bits=state.source_bytes * seven_bit,
        budget_used=state.finished_docs if in_docs else state.tokens,
        exhausted=state.at_end,
    )


def doc_span(doc: Document, offset: int, start: int, end: int) -> DocSpan:
    return {
        "file": doc.file,
        "byte": doc.byte,
        "row": doc.row,
        "offset": offset,
        "start": start,
        "end": end,
        "columns": doc.columns,
    }


def _identity(doc: DocSpan) -> list[str | int]:
    return [doc["file"], doc["byte"], doc["row"]]


def gzip_ratio(tokens: NDArray[np.int32]) -> float:
    raw = tokens.astype(">i4").tobytes()
    return len(gzip.compress(raw, compresslevel=9, mtime=0)) / len(raw)


class Finisher:
    def __init__(self, job: Job, plan: TokenPlan) -> None:
        self._positions = job.capture.positions
        self._gzip_ratio = job.tokens.gzip_ratio
        self._is_special = np.zeros(plan.vocab_size, bool)
        self._is_special[plan.special_ids] = True

    def of_cut(self, cut: Cut, state: LaneState) -> Sample | None:
        assistant = np.zeros(len(cut.tokens), bool) if self._positions == "assistant" else None
        docs, source_bytes = [], 0
        for source, offset, start, end in cut.spans:
            docs.append(doc_span(source.doc, offset, start, end))
            # A part of a document stands for its share of the bytes, and the parts add up to the whole.
            stop, count = offset + end - start, len(source.ids)
            source_bytes += source.size * stop // count - source.size * offset // count
            if assistant is not None and source.assistant is not None:
                assistant[start:end] = source.assistant[offset:stop]
        return self.sample(cut.tokens, {"docs": docs}, assistant, source_bytes, state)

    def sample(
        self,
        tokens: NDArray[np.int32],
        json: SampleJson,
        assistant: NDArray[np.bool_] | None,
        source_bytes: int,
        state: LaneState,
    ) -> Sample | None:
        """None for a sequence that has no position to store. It still takes its ordinal and its budget."""
        state.ordinal += 1
        state.tokens += len(tokens)
        try:
            special = self._is_special.take(tokens)
        except IndexError:
            origin = origin_among(json["docs"], state.ordinal - 1, int(tokens.argmax()))
            raise DistcapError(
                f"{origin}: token {tokens.max()} is outside the model's vocabulary "
                f"(0 to {len(self._is_special) - 1}). Remove it, or use another model."
            ) from None
        positions = None
        if self._positions == "last":
            positions = np.array([len(tokens) - 1], np.int32)
        elif self._positions != "all":
            positions = np.flatnonzero(~special if assistant is None else assistant).astype(np.int32)
            if not len(positions):
                state.drop("no_positions")
                return None
        if self._gzip_ratio:
            json["gzip_ratio"] = gzip_ratio(tokens)
        if docs := json["docs"]:
            runs_on = docs[0]["offset"] > 0 and state.last_stored == _identity(docs[0])
            state.stored_docs += len(docs) - runs_on
            state.last_stored = _identity(docs[-1])
        state.source_bytes += source_bytes
        stored = None if self._positions == "mean" else positions
        return Sample(state.ordinal - 1, tokens, json, special, stored, cursor_at(state))
