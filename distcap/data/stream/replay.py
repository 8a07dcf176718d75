"""Reads another job's output as a source, keeping its sequences, keys, order, splits and provenance."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
import xxhash

from distcap.data.stream.forming import Budget
from distcap.data.stream.samples import Finisher
from distcap.data.stream.sequences import LaneState
from distcap.errors import DistcapError
from distcap.job.schema import Job
from distcap.store.data_plan import DataPlan
from distcap.store.manifest import Manifest
from distcap.store.output import Output, StoredSample
from distcap.store.records import Split
from distcap.store.sample import Sample


def open_source(job: Job, location: str) -> Output:
    """`location` is where the plan found it. A URL is taken from the live job, for its credentials."""
    url = job.data.source[0] if "://" in location else location
    return Output.open(url, job.run.source_options, retry_seconds=job.run.retry_seconds)


def sequences_digest(manifest: Manifest) -> str:
    """It leaves out the rows, so that a source that was repaired on other hardware still passes."""
    sums = [f"{entry.path} {entry.sample_sum}" for entry in manifest.shards]
    return xxhash.xxh3_128_hexdigest(" ".join([manifest.fingerprint, *sums]).encode())


class Replay:
    """In a cursor, the window is a shard of the source's lane, and the place is a sample's within it."""

    def __init__(self, job: Job, plan: DataPlan) -> None:
        assert plan.tokens is not None
        self._output = open_source(job, plan.source.folders[0])
        if sequences_digest(self._output.manifest) != plan.source.revision:
            raise DistcapError(
                f"{plan.source.folders[0]} changed since the job was planned (it holds other sequences now). "
                "Put the planned output back, or choose a new output."
            )
        self._wants_turns = job.capture.positions == "assistant"
        self._finisher = Finisher(job, plan.tokens)

    def samples(self, split: Split, lane: int, state: LaneState, budget: Budget) -> Iterator[Sample]:
        entries = self._output.shards(split)
        first, last = (
            bisect.bisect_left(entries, n, key=lambda e: e.shard.lane.number) for n in (lane, lane + 1)
        )
        totals = self._output.manifest.totals[split]
        before = sum(entry.tokens for entry in entries[:first])
        state.at_end = state.at_end or first == last
        for number, entry in itertools.islice(enumerate(entries[first:last]), state.window[0], None):
            start = state.place if number == state.window[0] else 0
            stored = self._output.samples(entry, which=range(start, entry.sequences))
            for place in range(start + 1, entry.sequences + 1):
                if budget.is_spent(state):
                    return
                state.window, state.place = [number], place
                state.at_end = place == entry.sequences and first + number + 1 == last
                sample = next(stored)
                # The source's bytes are shared out by tokens, so that they add up to its own total.
                assert sample.tokens is not None
                at = before + state.tokens
                begun, ended = (
                    totals.source_bytes * n // totals.tokens for n in (at, at + len(sample.tokens))
                )
                if finished := self._finished(sample, ended - begun, state):
                    yield finished

    def _finished(self, stored: StoredSample, source_bytes: int, state: LaneState) -> Sample | None:
        assert stored.tokens is not None
        assistant = None
        if self._wants_turns:
            assistant = np.zeros(len(stored.tokens), bool)
            assistant[stored.positions] = True
        docs = stored.json["docs"]
        state.ordinal = stored.ordinal
        state.finished_docs += 1 if self._is_truncated() else sum(doc["offset"] == 0 for doc in docs)
        return self._finisher.sample(
            stored.tokens.astype(np.int32), stored.json, assistant, source_bytes, state
        )

    def _is_truncated(self) -> bool:
        return self._output.manifest.tokens is not None and self._output.manifest.tokens.mode == "truncate"
