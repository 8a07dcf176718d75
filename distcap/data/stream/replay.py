"""Reads another job's output as a source, keeping its sequences, keys, order, splits and provenance."""

from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import xxhash

from distcap.data.stream.sequences import SampleMaker
from distcap.data.stream.state import Budget, LaneEnding, ReplayPosition, RunningCounts
from distcap.errors import DistcapError
from distcap.format.output.manifest import Manifest
from distcap.format.output.reader import Output, StoredSample
from distcap.format.plan.data_plan import DataPlan
from distcap.format.records import Split
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job


def open_source(job: Job, location: str) -> Output:
    """`location` is where the plan found it. A URL is taken from the live job, for its credentials."""
    url = job.data.source[0] if "://" in location else location
    return Output.open(url, job.run.source_options, retry_seconds=job.run.retry_seconds)


def sequences_digest(manifest: Manifest) -> str:
    """It leaves out the rows, so that a source that was repaired on other hardware still passes."""
    sums = [f"{entry.path} {entry.sample_sum}" for entry in manifest.shards]
    return xxhash.xxh3_128_hexdigest(" ".join([manifest.fingerprint, *sums]).encode())


def source_splits(job: Job, manifest: Manifest) -> dict[Split, Split]:
    """The split of the source that each of the job's own is read from."""
    if job.data.split == "train":
        return {split: split for split in manifest.totals}
    if job.data.split != "validation" or "validation" not in manifest.totals:
        raise DistcapError(
            f"the source has no split {job.data.split!r}, only {' and '.join(manifest.totals)}",
            key="data.split",
            remedy="Name one of those, or remove the key.",
        )
    return {"train": "validation"}


class Replay:
    def __init__(self, job: Job, plan: DataPlan) -> None:
        self._job, self._plan = job, plan
        self._output = open_source(job, plan.source.folders[0])
        if sequences_digest(self._output.manifest) != plan.source.revision:
            raise DistcapError(
                f"{plan.source.folders[0]} changed since the job was planned (it holds other sequences now). "
                "Put the planned output back, or choose a new output."
            )

    def read(
        self, split: Split, lane: int, cursor: Cursor | None, limit: int | None = None
    ) -> Generator[Sample, None, LaneEnding]:
        theirs = source_splits(self._job, self._output.manifest)[split]
        plan, totals, every = self._plan, self._output.manifest.totals[theirs], self._output.shards(theirs)
        assert plan.tokens is not None
        first, last = (bisect_left(every, n, key=lambda e: e.shard.lane.number) for n in (lane, lane + 1))
        shards, tokens_before = every[first:last], sum(entry.tokens for entry in every[:first])
        position, counts = ReplayPosition.from_cursor(cursor), RunningCounts.from_cursor(cursor)
        budget, maker = (
            Budget.of(self._job, plan, split, lane, limit),
            SampleMaker(self._job, plan.tokens, counts),
        )
        samples, wants_assistant = self._samples_from(position, shards), "assistant" in maker.rows.marks
        while not budget.is_spent(counts) and (following := next(samples, None)):
            old, position = following
            assert old.tokens is not None
            tokens, marks = old.tokens.astype(np.int32), {}
            if wants_assistant and "assistant" not in old.json.get("marks", {}):  # Its positions tell.
                marks["assistant"] = np.zeros(len(tokens), bool)
                marks["assistant"][old.positions] = True
            # Bytes are apportioned by tokens, so that they add up to the source's own total.
            at = tokens_before + counts.tokens
            begun, ended = (totals.source_bytes * n // totals.tokens for n in (at, at + len(tokens)))
            begun_docs = sum(span["offset"] == 0 for span in old.json["docs"])
            counts.finish_docs(1 if plan.tokens.mode == "truncate" else begun_docs)
            if sample := maker.sample(tokens, old.json, marks, ended - begun, position, old.ordinal):
                yield sample
        return LaneEnding(
            counts.final(budget, position.at_end or not shards, plan.seven_bit), counts.cursor(position)
        )

    def _samples_from(
        self, start: ReplayPosition, shards: Sequence[ShardEntry]
    ) -> Iterator[tuple[StoredSample, ReplayPosition]]:
        """Each with the position after it."""
        for number, shard in enumerate(shards[start.shard :], start.shard):
            which = range(start.sample if number == start.shard else 0, shard.sequences)
            samples = self._output.samples(shard, which=which) if which else ()
            for after, stored in enumerate(samples, which.start + 1):
                yield stored, ReplayPosition(number, after, after == which.stop and shard is shards[-1])
