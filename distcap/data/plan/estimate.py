"""Estimates what a whole source yields, by building sequences from some of the documents of its profile."""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple

from distcap.data.plan.source_profile import SourceProfile
from distcap.data.stream.documents import Document, LaneEntry
from distcap.data.stream.rows import RowSelection
from distcap.data.stream.sequences import SequenceBuilder
from distcap.data.stream.state import Budget, LanePosition, RunningCounts
from distcap.data.stream.tokenising import tokenised
from distcap.data.stream.tokenizer import Tokenizer
from distcap.format.plan.data_plan import Kind, TokenPlan, Volume
from distcap.format.shard.sample import Sample
from distcap.job.model_keys import Positions
from distcap.job.schema import Job

TOKENISED_BYTES = 600_000
"""About how much text planning tokenises."""

_FEWEST_DOCS = 64
_LONGEST_TEXT = 64_000
_BYTES_A_TOKEN = 4


class Amounts(NamedTuple):
    docs: float = 0
    sequences: float = 0
    tokens: float = 0
    rows: float = 0
    json_bytes: float = 0

    def volume(self, exact: bool, fraction: float = 1) -> Volume:
        _, sequences, tokens, rows, json_bytes = (round(amount * fraction) for amount in self)
        return Volume(sequences=sequences, tokens=tokens, rows=rows, json_bytes=json_bytes, exact=exact)


def measure(samples: Iterable[Sample], positions: Positions) -> Amounts:
    selection = RowSelection(positions)
    sequences = tokens = rows = json_bytes = 0
    for sample in samples:
        sequences, tokens, rows = sequences + 1, tokens + sample.length, rows + selection.count(sample)
        json_bytes += len(json.dumps(sample.json, separators=(",", ":")))
    return Amounts(0, sequences, tokens, rows, json_bytes)


def estimate_source(
    job: Job, profile: SourceProfile, kind: Kind, plan: TokenPlan | None, tokenizer: Tokenizer | None
) -> Amounts:
    if not profile.docs:
        return Amounts()
    one_a_document = plan is None or plan.mode == "truncate"
    cap = plan.length * _BYTES_A_TOKEN if plan and one_a_document else math.inf
    length_matters = plan is not None and one_a_document and plan.overflow in ("drop", "error")
    chosen = _representatives(profile.docs, shorten=not length_matters)
    start, counts = LanePosition(), RunningCounts()
    entries = (LaneEntry(start.window, number, False, doc) for number, doc in enumerate(chosen))
    builder = SequenceBuilder(job, Budget(), start, counts)
    some = measure(builder.samples(tokenised(entries, job, kind, tokenizer), plan), job.capture.positions)
    # Tokens go with bytes far more steadily than with documents, so the larger sample sets the scale.
    size = profile.extrapolate(lambda part: sum(min(doc.size, cap) for doc in part.docs))
    by_size = size / max(1, sum(min(doc.size, cap) for doc in chosen))
    by_count = profile.extrapolate(lambda part: len(part.docs)) / len(chosen)
    by_sequence = by_count if one_a_document else by_size
    return Amounts(
        docs=counts.finished_docs * by_count,
        sequences=some.sequences * by_sequence,
        tokens=some.tokens * by_size,
        rows=some.rows * (by_sequence if RowSelection(job.capture.positions).is_one_row else by_size),
        json_bytes=some.json_bytes * by_sequence,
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
    return doc._replace(content=doc.content[:_LONGEST_TEXT], size=size)
