"""Finishes a sequence as a sample: its positions, its JSON, its counts and its cursor."""

import dataclasses
import gzip
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.documents import Document
from distcap.data.modes import Cut, Progress
from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.store.data_plan import LaneCounts, TokenPlan
from distcap.store.sample import Cursor, DocSpan, Sample, SampleJson

_STATE: Callable[[Progress], tuple[Any, ...]] = operator.attrgetter(
    *(field.name for field in dataclasses.fields(Progress))
)


def cursor_at(progress: Progress) -> Cursor:
    return {"lane": list(_STATE(progress))}


def progress_at(cursor: Cursor | None) -> Progress:
    return Progress(*cursor["lane"]) if cursor else Progress()


def counts_at(progress: Progress, in_docs: bool, seven_bit: bool) -> LaneCounts:
    return LaneCounts(
        docs=progress.stored_docs,
        dropped=dict(sorted(progress.dropped.items())),
        truncated=progress.truncated,
        source_bytes=progress.source_bytes,
        lost_bits=progress.source_bytes * seven_bit,
        budget_used=progress.finished_docs if in_docs else progress.tokens,
        exhausted=progress.at_end,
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


def gzip_ratio(tokens: NDArray[np.int32]) -> float:
    raw = tokens.astype(">i4").tobytes()
    return len(gzip.compress(raw, compresslevel=9, mtime=0)) / len(raw)


class Finisher:
    def __init__(self, job: Job, plan: TokenPlan) -> None:
        self._positions = job.capture.positions
        self._gzip_ratio = job.tokens.gzip_ratio
        self._is_special = np.zeros(plan.vocab_size, bool)
        self._is_special[plan.special_ids] = True

    def of_cut(self, cut: Cut, progress: Progress) -> Sample | None:
        assistant = np.zeros(len(cut.tokens), bool) if self._positions == "assistant" else None
        docs, source_bytes = [], 0
        for source, offset, start, end in cut.spans:
            docs.append(doc_span(source.doc, offset, start, end))
            # A part of a document stands for its share of the bytes, and the parts add up to the whole.
            stop, count = offset + end - start, len(source.ids)
            source_bytes += source.size * stop // count - source.size * offset // count
            if assistant is not None and source.assistant is not None:
                assistant[start:end] = source.assistant[offset:stop]
        return self.sample(cut.tokens, {"docs": docs}, assistant, source_bytes, progress)

    def sample(
        self,
        tokens: NDArray[np.int32],
        json: SampleJson,
        assistant: NDArray[np.bool_] | None,
        source_bytes: int,
        progress: Progress,
    ) -> Sample | None:
        """None for a sequence that has no position to store. It still takes its ordinal and its budget."""
        progress.ordinal += 1
        progress.tokens += len(tokens)
        try:
            special = self._is_special.take(tokens)
        except IndexError:
            raise DistcapError(
                f"{Sample(0, tokens, json).origin(int(tokens.argmax()))}: token {tokens.max()} is outside "
                f"the model's vocabulary (0 to {len(self._is_special) - 1}). Remove it, or use another model."
            ) from None
        positions = None
        if self._positions == "last":
            positions = np.array([len(tokens) - 1], np.int32)
        elif self._positions != "all":
            positions = np.flatnonzero(~special if assistant is None else assistant).astype(np.int32)
            if not len(positions):
                progress.drop("no_positions")
                return None
        if self._gzip_ratio:
            json["gzip_ratio"] = gzip_ratio(tokens)
        if docs := json["docs"]:
            first, last = docs[0], docs[-1]
            runs_on = first["offset"] > 0 and progress.last_stored == [
                first["file"],
                first["byte"],
                first["row"],
            ]
            progress.stored_docs += len(docs) - runs_on
            progress.last_stored = [last["file"], last["byte"], last["row"]]
        progress.source_bytes += source_bytes
        stored = None if self._positions == "mean" else positions
        return Sample(progress.ordinal - 1, tokens, json, special, stored, cursor_at(progress))
