"""Reads another job's output as a source, keeping its sequences, keys, order, splits and provenance."""

from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from distcap.data.stream.sequences import SampleMaker
from distcap.data.stream.state import Budget, LaneEnding, ReplayPosition, RunningCounts
from distcap.errors import DistcapError
from distcap.format.output.manifest import Manifest, find_manifest
from distcap.format.output.reader import Output, StoredSample
from distcap.format.output.revisions import manifest_at
from distcap.format.plan.data_plan import DataPlan, Source
from distcap.format.records import Split
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job
from distcap.storage.opening import open_folder


def open_source(job: Job, location: str) -> Output:
    return Output.open(_url(job, location), job.run.source_options, retry_seconds=job.run.retry_seconds)


def open_as_planned(job: Job, source: Source) -> Output:
    """Without the sequences that it has gained since, or is gaining."""
    location = source.folders[0]
    folder = open_folder(_url(job, location), job.run.source_options, job.run.retry_seconds)
    if manifest := manifest_at(folder, find_manifest(folder), source.revision):
        return Output(folder, manifest)
    open_source(job, location)  # An unfinished output has a refusal of its own.
    raise DistcapError(
        f"{location} changed since the job was planned (it holds other sequences now). "
        "Put the planned output back, or choose a new output."
    )


def _url(job: Job, location: str) -> str:
    """`location` is where the plan found it. A URL is taken from the live job, for its credentials."""
    return job.data.source[0] if "://" in location else location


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
        self._output = open_as_planned(job, plan.source)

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

        def bytes_before(tokens: int) -> int:
            """Bytes are apportioned by tokens, so that they add up to the source's own total."""
            return totals.source_bytes * (tokens_before + tokens) // max(1, totals.tokens)

        if not counts.dropped:  # The cursor may be from a smaller source, with another total.
            counts.recount_bytes(bytes_before(counts.tokens) - bytes_before(0))
        samples, wants_assistant = self._samples_from(position, shards), "assistant" in maker.rows.marks
        while not budget.is_spent(counts) and (following := next(samples, None)):
            old, position = following
            assert old.tokens is not None
            tokens, marks = old.tokens.astype(np.int32), {}
            if wants_assistant and "assistant" not in old.json.get("marks", {}):  # Its positions tell.
                marks["assistant"] = np.zeros(len(tokens), bool)
                marks["assistant"][old.positions] = True
            source_bytes = bytes_before(counts.tokens + len(tokens)) - bytes_before(counts.tokens)
            begun_docs = sum(span["offset"] == 0 for span in old.json["docs"])
            counts.finish_docs(1 if plan.tokens.mode == "truncate" else begun_docs)
            if sample := maker.sample(tokens, old.json, marks, source_bytes, position, old.ordinal):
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
