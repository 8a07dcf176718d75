"""Estimates what a whole source yields, by forming sequences from part of a survey's documents."""

import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

from distcap.data.plan.source_profile import Probe, Survey
from distcap.data.stream.documents import Document
from distcap.data.stream.forming import ArrayFormer, Budget, TokenFormer
from distcap.data.stream.sequences import LaneState
from distcap.data.stream.shuffle import FIRST_WINDOW, Entry
from distcap.job.model_keys import Positions
from distcap.store.data_plan import TokenPlan, Volume
from distcap.store.sample import Sample

TOKENISED_BYTES = 600_000
"""About how much text planning tokenises."""

_FEWEST_DOCS = 64
_LONGEST_TEXT = 64_000
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class Yield:
    docs: float = 0
    sequences: float = 0
    tokens: float = 0
    rows: float = 0
    json_bytes: float = 0

    def times(self, factor: float) -> "Yield":
        return Yield(*(amount * factor for amount in dataclasses.astuple(self)))

    def volume(self, exact: bool) -> Volume:
        sequences, tokens, rows, json_bytes = (round(amount) for amount in dataclasses.astuple(self)[1:])
        return Volume(sequences=sequences, tokens=tokens, rows=rows, json_bytes=json_bytes, exact=exact)


def measure(samples: Iterable[Sample], positions: Positions) -> Yield:
    sequences = tokens = rows = json_bytes = 0
    for sample in samples:
        sequences += 1
        tokens += sample.length
        rows += (
            1 if positions == "mean" else sample.length if sample.positions is None else len(sample.positions)
        )
        json_bytes += len(json.dumps(sample.json, separators=(",", ":")))
    return Yield(0, sequences, tokens, rows, json_bytes)


def weights(found: Survey, total: int) -> list[float]:
    """How many times each probe's documents must be taken to stand for the whole source."""
    represented = sum(probe.piece.size for probe in found.probes) or 1
    return [
        total / represented * probe.piece.size / probe.covered if probe.covered else 0
        for probe in found.probes
    ]


def whole_yield(
    found: Survey, total: int, former: TokenFormer | ArrayFormer, plan: TokenPlan | None, positions: Positions
) -> Yield:
    docs = [doc for probe in found.probes for doc in probe.docs]
    if not docs:
        return Yield()
    one_a_document = plan is None or plan.mode == "truncate"
    cap = plan.length * _BYTES_A_TOKEN if plan and one_a_document else math.inf
    chosen = _representatives(
        docs, shorten=not (plan and one_a_document and plan.overflow in ("drop", "error"))
    )
    state = LaneState()
    entries = (Entry(FIRST_WINDOW, place, False, doc) for place, doc in enumerate(chosen))
    part = measure(former.samples(entries, state, Budget()), positions)
    # Tokens go with bytes far more steadily than with documents, so the larger sample sets the scale.
    count = size = 0.0
    for probe, weight in zip(found.probes, weights(found, total), strict=True):
        count += weight * len(probe.docs)
        size += weight * sum(min(doc.size, cap) for doc in probe.docs)
    by_count = count / len(chosen)
    by_size = size / max(1, sum(min(doc.size, cap) for doc in chosen))
    by_sequence = by_count if one_a_document else by_size
    return Yield(
        docs=state.finished_docs * by_count,
        sequences=part.sequences * by_sequence,
        tokens=part.tokens * by_size,
        rows=part.rows * (by_sequence if positions in ("last", "mean") else by_size),
        json_bytes=part.json_bytes * by_sequence,
    )


def _representatives(docs: list[Document], shorten: bool) -> list[Document]:
    """Evenly spaced in order of size, which matches the spread of sizes better than a random choice."""
    size = sum(min(doc.size, _LONGEST_TEXT) for doc in docs)
    count = min(len(docs), max(_FEWEST_DOCS, len(docs) * TOKENISED_BYTES // max(1, size)))
    order = sorted(range(len(docs)), key=lambda index: docs[index].size)
    chosen = [
        docs[index] for index in sorted(order[(2 * i + 1) * len(docs) // (2 * count)] for i in range(count))
    ]
    return [_shortened(doc) for doc in chosen] if shorten else chosen


def _shortened(doc: Document) -> Document:
    if not isinstance(doc.content, str) or len(doc.content) <= _LONGEST_TEXT:
        return doc
    size = doc.size * _LONGEST_TEXT // len(doc.content)
    return dataclasses.replace(doc, content=doc.content[:_LONGEST_TEXT], size=size)


def may_run_dry(probes: list[Probe], fraction: float, in_docs: bool) -> bool:
    """Whether some piece yields too little to give its share of a budget for this fraction of the source."""
    amounts = [
        (len(probe.docs) if in_docs else sum(doc.size for doc in probe.docs), probe.covered)
        for probe in probes
        if probe.covered
    ]
    if not amounts or fraction >= 1:
        return False
    mean = sum(amount for amount, _ in amounts) / sum(covered for _, covered in amounts)
    return min(amount / covered for amount, covered in amounts) < fraction * mean
