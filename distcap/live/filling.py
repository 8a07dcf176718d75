"""Runs the engine, on the caller's thread, until the shuffle buffer has the rows that a phase needs."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from distcap.data.stream.decoding import decoded
from distcap.data.stream.processors import STEPS_A_SECOND
from distcap.errors import DistcapError
from distcap.format.names import LaneId, ShardId
from distcap.format.plan.job_plan import Plan, ShardLimits
from distcap.format.shard import tar
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics
from distcap.format.shard.writer import Members
from distcap.job.schema import Job
from distcap.live.engine_settings import EngineSettings, rounds_float32_products
from distcap.live.shuffle_buffer import ShuffleBuffer
from distcap.model.loading.placement import LocalRank
from distcap.read.rows import unaligned
from distcap.read.split import IntArray
from distcap.runtime.engine import Engine, SweepingEngine, load_engine
from distcap.runtime.feed import ShardWork
from distcap.runtime.plan.cuts import cut_shards, within_memory
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal
from distcap.runtime.sink import Sink
from distcap.runtime.stages import Stages
from distcap.storage.background import prefetched

_log = logging.getLogger(__name__)

_MOST_TOKENS, _MOST_SEQUENCES = 2**21, 2**13


class ServedRows:
    """Which of a sample's rows a stream serves."""

    def __init__(self, plan: Plan, skip_special: bool) -> None:
        self._hooks, self._selections, self._skip_special = plan.hooks, plan.selections, skip_special
        self._first, *others = plan.hooks
        rows = self._selections.of(self._first)
        for name in others:
            theirs = self._selections.of(name)
            # Hooks with one row a sequence line up too, as long as no row is left out of one of them.
            can_skip = skip_special and not (rows.pool and theirs.pool)
            if theirs != rows and (can_skip or not (rows.is_one_row and theirs.is_one_row)):
                raise unaligned(self._first, name, f"positions ({rows}, and {theirs})")
        self.is_one_each = rows.is_one_row and not skip_special
        self.longest = plan.hooks[self._first].rows or 1
        if plan.data and plan.data.tokens and not rows.is_one_row:
            self.longest = plan.data.tokens.length
        if plan.data and plan.data.media and not rows.is_one_row:
            geometry, seconds = plan.hooks[self._first].geometry, plan.data.media.length / STEPS_A_SECOND
            self.longest = len(geometry.special_at(seconds)) if geometry else 1

    def expected(self, sample: Sample) -> int:
        """Before any is left out, and without the model."""
        return self._selections.count(sample, self._first)

    def found(self, members: Members) -> int:
        counts = {len(members[hook.members[0]]): name for name, hook in self._hooks.items()}
        if len(counts) > 1:
            raise unaligned(*list(counts.values())[:2])
        return next(iter(counts))

    def among(self, sample: Sample, rows: int) -> IntArray:
        selections, hook = self._selections, self._first
        flags = selections.special(sample, hook) if self._skip_special else None
        if flags is None or selections.of(hook).pool:
            return np.arange(rows)
        special = flags[selections.indices(sample, hook)]
        assert len(special) == rows, "the plan must know which tokens have rows"
        return np.flatnonzero(~special)


class _BufferSink:
    bytes = 0

    def __init__(self, buffer: ShuffleBuffer, rows: ServedRows, *, has_skipped: bool) -> None:
        self._buffer, self._rows, self._has_skipped = buffer, rows, has_skipped

    def add(self, samples: Iterable[tuple[Sample, Members]]) -> None:
        for sample, members in samples:
            count = self._rows.found(members)
            if self._has_skipped and count != self._rows.expected(sample):
                raise DistcapError(
                    f"only the model can tell how many rows {sample.origin()} has, so the place is unknown",
                    key="start",
                    remedy="Store the job, and resume with batches.",
                )
            self._buffer.add(members, self._rows.among(sample, count))

    def commit(self, statistics: Statistics) -> None:
        pass

    def discard(self) -> None:
        pass


class Filler:
    def __init__(
        self, job: Job, plan: Plan, local: LocalRank, rows: ServedRows, buffer: ShuffleBuffer
    ) -> None:
        self._job, self._plan, self._local, self._rows, self._buffer = job, plan, local, rows, buffer
        self._has_skipped = False
        self._engine: Engine | None = None
        self._settings = EngineSettings(job.run)

    def portions(self, samples: Iterator[Sample], rows: int, skipped_rows: int) -> Iterator[list[Sample]]:
        """Cut alike wherever a stream starts, so that the model's batches, and their rounding, are too."""
        limits = ShardLimits(
            bytes=rows + len(tar.END_OF_ARCHIVE), tokens=_MOST_TOKENS, sequences=_MOST_SEQUENCES
        )
        limits = within_memory(limits, self._plan.data.media if self._plan.data else None)
        portions = (decoded(cut.samples) for cut in cut_shards(samples, self._rows.expected, limits))
        cuts = prefetched(filter(None, portions))
        if skipped_rows and self._job.generation is not None and not self._rows.is_one_each:
            _log.warning(
                "start: only the model knows how long responses are, so it writes the earlier ones again"
            )
            skipped_rows = 0
        for portion in cuts if skipped_rows else ():
            served = sum(len(self._rows.among(sample, self._rows.expected(sample))) for sample in portion)
            if self._buffer.arrived + served > skipped_rows:
                yield portion
                break
            self._buffer.arrived += served
            self._has_skipped = True
        yield from cuts

    def run(self, samples: list[Sample]) -> None:
        work = ShardWork(ShardId(LaneId("train", 0), 0), None, samples, 0)
        sink = Sink(lambda _: _BufferSink(self._buffer, self._rows, has_skipped=self._has_skipped), 1)
        with self._settings.applied():
            engine = self._engine = self._engine or self._load(samples)
            # No signal handler is set: those are the trainer's.
            Stages(lambda _: iter([work]), lambda _: engine, sink, Progress(), StopSignal()).run()

    def _load(self, samples: list[Sample]) -> Engine:
        engine = load_engine(self._job, self._plan, self._local, samples)
        if isinstance(engine, SweepingEngine) and self._job.generation is None:
            _log.warning(
                "the model runs a layer at a time, and a stream loads every layer anew for a small part of "
                "its buffer. Storing the job is far faster"
            )
        if self._plan.model and self._plan.model.dtype == "float32" and rounds_float32_products():
            _log.warning(
                "this process has lowered torch's float32 matmul precision, so the rows may round more than "
                'a stored job\'s. For equal ones, call torch.set_float32_matmul_precision("highest")'
            )
        return engine

    def close(self) -> None:
        if self._engine is not None:
            with self._settings.applied():
                self._engine.close()
            self._engine = None
