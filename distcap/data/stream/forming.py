"""Turns a lane's entries into its samples, up to a budget."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from distcap.data.stream.samples import Finisher, cursor_at, doc_span
from distcap.data.stream.sequences import LaneState, form
from distcap.data.stream.shuffle import Entry
from distcap.data.stream.tokenising import Encoder
from distcap.data.stream.tokenizer import Tokenizer
from distcap.job.schema import Job
from distcap.store.data_plan import Kind, TokenPlan
from distcap.store.sample import Sample


class Budget(NamedTuple):
    docs: int | None = None
    tokens: int | None = None

    def is_spent(self, state: LaneState) -> bool:
        docs, tokens = (math.inf if limit is None else limit for limit in self)
        return state.finished_docs >= docs or state.tokens >= tokens


class TokenFormer:
    def __init__(self, job: Job, kind: Kind, plan: TokenPlan, tokenizer: Tokenizer) -> None:
        self._plan = plan
        self._min_length = job.tokens.min_length
        self._encoder = Encoder(job, kind, tokenizer)
        self._finisher = Finisher(job, plan)

    def samples(self, entries: Iterator[Entry], state: LaneState, budget: Budget) -> Iterator[Sample]:
        cuts = form(self._encoder.stream(entries), self._plan, self._min_length, state, budget.docs)
        tokens = math.inf if budget.tokens is None else budget.tokens
        while state.tokens < tokens and (cut := next(cuts, None)):
            if sample := self._finisher.of_cut(cut, state):
                yield sample


class ArrayFormer:
    def samples(self, entries: Iterator[Entry], state: LaneState, budget: Budget) -> Iterator[Sample]:
        while not budget.is_spent(state):
            entry = next(entries, None)
            if entry is None:
                state.at_end = True
                return
            state.leave(entry)
            if isinstance(doc := entry.item, str):
                state.drop(doc)
                continue
            length = max(doc.content.shape, default=1)
            state.ordinal = state.stored_docs = state.finished_docs = state.ordinal + 1
            state.tokens += length
            state.source_bytes += doc.size
            docs = [doc_span(doc, 0, 0, length)]
            yield Sample(state.ordinal - 1, doc.content, {"docs": docs}, cursor=cursor_at(state))
