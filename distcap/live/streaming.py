"""`stream`: shuffled batches straight from the model."""

import bisect
import itertools
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distcap.errors import DistcapError
from distcap.format.plan.job_plan import Plan
from distcap.job.quantities import counted, format_size
from distcap.job.schema import Job, parse_job, read_settings
from distcap.live.borrowing import apart_from_the_caller
from distcap.live.filling import Filler, ServedRows
from distcap.live.lanes import rank_samples
from distcap.live.shuffle_buffer import BOOKKEEPING_BYTES, MOST_ROWS, Phases, ShuffleBuffer
from distcap.model.loading.devices import free_host_memory
from distcap.read.arguments import buffer_bytes, checked_int, reporting_out_of_memory
from distcap.read.decoding import RowDecoder, check_dtype, is_narrow
from distcap.read.sampler.batches import STRATA
from distcap.read.sampler.pool import BufferPool
from distcap.read.sampler.ranks import current_worker
from distcap.read.split import IntArray
from distcap.runtime.identity import identify
from distcap.runtime.plan.planner import make_plan

_log = logging.getLogger(__name__)

_MIXES_NEARLY_AS_WELL = 0.8
_BATCHES_ALIVE = 2  # The caller's last, and the one being handed over.


def stream(
    job: Job | Mapping[str, Any] | str | os.PathLike[str],
    batch_size: int = 4096,
    *,
    seed: int = 0,
    buffer: int | str = "2GB",
    skip_special: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    start: int = 0,
    steps: int | None = None,
) -> Iterator[Any]:
    """Shuffled `[batch_size, width]` tensors of a job's training rows, or dicts of them for several hooks.

    `job` needs no `output`, and may be a file. Each row comes once, to one rank. `start` is the number of
    batches that this rank has had, and with `steps` it has exactly that many in all. See docs/python.md.
    """
    options = StreamOptions(
        checked_int("batch_size", batch_size, 1),
        checked_int("seed", seed, 0),
        buffer_bytes(buffer),
        skip_special,
        checked_int("start", start, 0),
        None if steps is None else checked_int("steps", steps, 1),
    )
    if current_worker()[1] > 1:
        raise DistcapError("each DataLoader worker would stream the same rows", remedy="Set num_workers=0.")
    check_dtype(dtype)
    parsed = _parsed(job)
    with apart_from_the_caller():
        plan, _ = make_plan(parsed)
    decoders = {
        name: RowDecoder(name, record, dtype, device, may_overflow=dtype is not None and is_narrow(dtype))
        for name, record in plan.hooks.items()
    }
    return iter(Stream(parsed, plan, decoders, options))


def _parsed(given: Job | Mapping[str, Any] | str | os.PathLike[str]) -> Job:
    if isinstance(given, str | os.PathLike):
        given = read_settings(Path(given))
    job = parse_job({**given, "output": "none"} if isinstance(given, Mapping) else given)
    if job.model is None or job.adapt is not None:
        raise DistcapError("stream needs a job with model.name and capture.hooks, and no adapt section.")
    return job


@dataclass(frozen=True)
class StreamOptions:
    batch_size: int
    seed: int
    buffer: int
    skip_special: bool
    start: int
    steps: int | None


class Stream:
    """Refuses what it can on construction, and loads no weight until it is iterated."""

    def __init__(
        self, job: Job, plan: Plan, decoders: Mapping[str, RowDecoder], options: StreamOptions
    ) -> None:
        assert plan.data is not None
        self._job, self._plan, self._data = job, plan, plan.data
        self._decoders, self._options = decoders, options
        # A SLURM array's tasks are separate trainings, so only the launcher's ranks share the rows.
        self._identity = identify(os.environ, task="0/1")
        self._rows = ServedRows(plan, options.skip_special)
        self._check_steps()
        self._phases = self._phases_within_buffer()

    def _check_steps(self) -> None:
        options, ranks, volume = self._options, self._identity.world_size, self._data.volumes["train"]
        if options.steps is None:
            if ranks > 1 and self._identity.rank == 0:
                _log.warning("ranks get unequally many batches, which hangs an all-reduce. Pass steps=N")
        elif options.start > options.steps:
            raise DistcapError(f"start={options.start:,} lies past steps={options.steps:,}.")
        elif volume.exact and self._data.tokens and volume.rows < options.steps * options.batch_size * ranks:
            raise self._too_few(f"the job has {counted(volume.rows, 'row')} for {counted(ranks, 'rank')}")

    def _too_few(self, found: str) -> DistcapError:
        return DistcapError(
            f"{self._options.steps:,} batches of {self._options.batch_size:,} are too many: {found}",
            key="steps",
            remedy="Lower steps, or give the job more data.",
        )

    def _phases_within_buffer(self) -> Phases:
        buffer = self._options.buffer
        rows = (buffer - self._bytes_with(0)) // (self._bytes_with(1) - self._bytes_with(0))
        phases = Phases.within(rows, self._rows.longest)
        if (needed := self._bytes_with(phases.peak_rows)) > buffer:
            _log.warning(
                "buffer=%s is too small for these batches and sequences, so about %s are used",
                *(format_size(buffer), format_size(needed)),
            )
        if self._identity.rank == 0:
            self._warn_of_poor_mixing(phases)
        free = free_host_memory()
        if min(needed, self._plan.estimate.bytes // self._identity.world_size) > free:
            problem = f"it takes {format_size(needed)}, and {format_size(free)} of memory is free"
            raise DistcapError(problem, key="buffer", remedy="Lower it.")
        return phases

    def _bytes_with(self, rows: int) -> int:
        """With so many in the shuffle buffer, where another batch's worth waits to be served."""
        size, stored = self._options.batch_size, sum(hook.row_bytes for hook in self._plan.hooks.values())
        decoded = sum(decoder.decoded_row_bytes for decoder in self._decoders.values())
        return _BATCHES_ALIVE * size * (stored + decoded) + (rows + size) * (stored + BOOKKEEPING_BYTES)

    def _warn_of_poor_mixing(self, phases: Phases) -> None:
        volume, size = self._data.volumes["train"], self._options.batch_size
        length = max(1, volume.rows) / max(1, volume.sequences)
        ours = (phases.mixed_rows + size) / length
        own = max(1, volume.sequences // self._identity.world_size)
        stored = min(STRATA, own)

        def met(sequences: float) -> float:
            """By a batch that draws on so many."""
            return sequences * -math.expm1(-size / sequences)

        if met(ours) >= _MIXES_NEARLY_AS_WELL * met(stored):
            return
        rows = bisect.bisect_left(
            range(MOST_ROWS),
            min(STRATA, 2 * own) * length,  # A short stream is all ends, which mix half as much.
            key=lambda rows: Phases.within(rows, self._rows.longest).mixed_rows,
        )
        # Rounded up, since a size is printed to three digits.
        enough = format_size(1.01 * self._bytes_with(rows))
        remedy = f"buffer={enough}" if rows < MOST_ROWS else "shorter sequences"
        _log.warning(
            "with buffer=%s a batch mixes only about %d sequences, and one of the stored job about %d; "
            "%s would mix as well",
            *(format_size(self._options.buffer), met(ours), met(stored), remedy),
        )

    def __iter__(self) -> Iterator[Any]:
        options, identity = self._options, self._identity
        layout = [member for hook in self._plan.hooks.values() for member in hook.layout]
        first_phase = options.start * options.batch_size // self._phases.rows
        with reporting_out_of_memory("these batches", "Lower buffer or batch_size."):
            seed = options.seed, identity.rank
            buffer = ShuffleBuffer(layout, self._phases, options.batch_size, seed, first_phase)
            pools = {member.name: BufferPool(options.batch_size, member.row_bytes) for member in layout}
            with closing(Filler(self._job, self._plan, identity.local, self._rows, buffer)) as filler:
                left = None if options.steps is None else options.steps - options.start
                batches = self._batched(self._served(buffer, filler, first_phase))
                for slots in itertools.islice(batches, left):
                    arrays = {name: pool.take(buffer.members[name], slots) for name, pool in pools.items()}
                    buffer.release(slots)
                    batch = {
                        name: decoder([arrays[member] for member in decoder.record.members])
                        for name, decoder in self._decoders.items()
                    }
                    yield batch if len(batch) > 1 else batch.popitem()[1]

    def _served(self, buffer: ShuffleBuffer, filler: Filler, first_phase: int) -> Iterator[IntArray]:
        """The slots of each phase's rows, from the row that `start` names."""
        (size, reach, portion_rows), options, identity = self._phases, self._options, self._identity
        place = self._plan.selections.with_rows
        samples = rank_samples(self._job, self._data, identity.rank, identity.world_size, place)
        portions = filler.portions(samples, portion_rows, max(0, first_phase - reach) * size)
        phases = had = None
        for number in itertools.count(first_phase):
            while phases is None and buffer.arrived < (number + reach + 1) * size:
                if portion := next(portions, None):
                    filler.run(portion)
                else:
                    phases = buffer.end()
                    filler.close()
                    self._check_length(buffer.arrived)
            if phases is not None and number >= phases:
                return
            if had is None:
                had = options.start * options.batch_size - buffer.rows_before(number)
            slots = buffer.slots_of(number)
            buffer.release(slots[:had])
            yield slots[had:]
            had = max(0, had - len(slots))

    def _check_length(self, rows: int) -> None:
        options = self._options
        if options.steps is not None and rows < options.steps * options.batch_size:
            raise self._too_few(f"this rank has {counted(rows, 'row')}")
        if options.start > (batches := -(-rows // options.batch_size)):
            raise DistcapError(f"start={options.start:,} lies past the last batch: there are {batches:,}.")
        if not rows:
            raise DistcapError(
                "the job has no row for this rank", remedy="Give it more data, or fewer ranks."
            )

    def _batched(self, phases: Iterator[IntArray]) -> Iterator[IntArray]:
        size, waiting = self._options.batch_size, np.empty(0, np.int64)
        for slots in phases:
            waiting = np.concatenate([waiting, slots])
            while len(waiting) >= size:
                batch, waiting = waiting[:size], waiting[size:]
                yield batch
        if len(waiting):
            yield waiting
