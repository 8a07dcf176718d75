"""The engine for a model that runs a layer at a time: the resident engine's batches, many in one sweep."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from distcap.errors import DistcapError, FailureError
from distcap.format.shard.sample import Sample
from distcap.model.capture.batch import CapturedBatch
from distcap.model.capture.stacks import unsent_elements
from distcap.model.capturer import Capturer, free_memory, is_out_of_memory
from distcap.model.loading.meta_model import DTYPES

_log = logging.getLogger(__name__)

_MOST_PASSES = 1024
"""Each pass's hooks are on the model at once, and every pass steps over the others'."""


class _Batch(NamedTuple):
    indices: list[int]
    samples: list[Sample]
    fraction: float
    """Of the memory that a sweep may take."""


class Sweeper:
    def __init__(self, capturer: Capturer) -> None:
        assert capturer.hooked.streamed is not None and capturer.hooked.structure is not None
        self._capturer, self._hooked = capturer, capturer.hooked
        self._budget = capturer.hooked.streamed.budget
        self._most = 1.0
        """Of the budget. Running out of memory lowers it."""
        self._warned = False
        calls = sum(block.path in self._budget.footprint.blocks for block in capturer.hooked.structure.blocks)
        self._steps = calls * self._hooked.passes

    @property
    def description(self) -> str:
        return self._capturer.description

    @property
    def setup(self) -> dict[str, Any]:
        return self._capturer.setup

    def fraction(self, samples: Sequence[Sample]) -> float:
        return sum(batch.fraction for batch in self._batches(samples)) / self._most

    def capture(self, samples: Sequence[Sample]) -> Iterator[CapturedBatch]:
        return self.sweep([samples], lambda _: None)

    def sweep(
        self, shards: Sequence[Sequence[Sample]], advanced: Callable[[float], None]
    ) -> Iterator[CapturedBatch]:
        """A shard that is too large for one sweep takes several. Its batches stay as they are."""
        by_shard = [list(self._batches(samples)) for samples in shards]
        pending = deque(batch for batches in by_shard for batch in batches)
        self._warn_of_large_shards(by_shard)
        while pending:
            taken, batches = pending[0].fraction, [pending.popleft()]
            while pending and taken + pending[0].fraction <= self._most:
                taken += pending[0].fraction
                batches.append(pending.popleft())
            if results := deque(self._attempt(batches, advanced)):
                while results:  # The writer frees each one's memory, not the next sweep.
                    yield results.popleft()
            elif len(batches) > 1:
                self._most = taken / 2
                _log.warning("Out of memory: going on with shorter sweeps. A lower run.max_memory avoids it.")
                pending.extendleft(reversed(batches))
            else:
                self._shrink(batches[0].samples)
                pending = deque(part for batch in [*batches, *pending] for part in self._parts(batch))

    def close(self) -> None:
        del self._hooked
        self._capturer.close()

    def _warn_of_large_shards(self, by_shard: list[list[_Batch]]) -> None:
        fractions = (sum(batch.fraction for batch in batches) for batches in by_shard if len(batches) > 1)
        if not self._warned and (sweeps := math.ceil(max(fractions, default=0) / self._most)) > 1:
            self._warned = True
            _log.warning(
                "A shard takes %d sweeps here, and a kill costs all of them. Raise run.max_memory, or start "
                "the job with a lower shards.size.",
                sweeps,
            )

    def _shrink(self, samples: Sequence[Sample]) -> None:
        """Halve batches until this one, which did not fit even alone, comes apart."""
        if len(samples) == 1:
            raise FailureError(
                f"out of memory on the one sequence from {samples[0].origin()}, even a layer at a time. "
                "Set a lower tokens.length, or use a larger device."
            )
        hooked = self._hooked
        hooked.batch_tokens = min(hooked.batch_tokens, sum(self._capturer.size(s).tokens for s in samples))
        while hooked.batch_tokens > 1:
            hooked.batch_tokens //= 2
            if len(list(self._capturer.batches(samples))) > 1:
                break
        _log.warning("Out of memory: going on with %d tokens a batch.", hooked.batch_tokens)
        self._most = 1.0  # The batch was to blame, and short sweeps would move the weights far more often.

    def _parts(self, batch: _Batch) -> Iterator[_Batch]:
        for part in self._batches(batch.samples):
            yield part._replace(indices=[batch.indices[index] for index in part.indices])

    def _attempt(self, batches: list[_Batch], advanced: Callable[[float], None]) -> list[CapturedBatch]:
        """Empty if they did not fit in memory."""
        worth = [sum(sample.length for sample in batch.samples) / self._steps for batch in batches]
        try:
            return self._hooked.together(
                [partial(self._capturer.forward, batch.indices, batch.samples) for batch in batches],
                lambda number: advanced(0 if number is None else worth[number]),
            )
        except Exception as error:
            if isinstance(error, DistcapError) or not is_out_of_memory(error):
                raise
        free_memory()  # Only now has the traceback let go of the passes' tensors.
        return []

    def _batches(self, samples: Sequence[Sample]) -> Iterator[_Batch]:
        for indices in self._capturer.batches(samples):
            chosen = [samples[index] for index in indices]
            yield _Batch(indices, chosen, max(self._fraction(chosen), 1 / _MOST_PASSES))

    def _fraction(self, samples: Sequence[Sample]) -> float:
        hooked, footprint = self._hooked, self._budget.footprint
        lengths = [self._capturer.size(sample).tokens for sample in samples]
        padded = self._capturer.limits().padding is not None
        tokens = len(lengths) * max(lengths) if padded else sum(lengths)
        held = tokens * footprint.token + (0 if hooked.attending else tokens * max(lengths) * footprint.pair)
        rows = sum(max(self._capturer.selections.counts(sample)) for sample in samples)
        unsent = unsent_elements(hooked.records, rows, self._capturer.stack_elements)
        held += unsent * DTYPES[hooked.plan.dtype].itemsize
        return self._budget.fraction(held, sum(self._capturer.size(s).captured_bytes for s in samples))
