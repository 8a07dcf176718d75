"""The engine for a model that runs a layer at a time: the resident engine's batches, many in one sweep."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from distcap.errors import DistcapError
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
        pending = deque(batch for samples in shards for batch in self._batches(samples))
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
                for part in self._capturer.capture(batches[0].samples):  # Which halves the batch.
                    part.indices = [batches[0].indices[index] for index in part.indices]
                    advanced(0)
                    yield part

    def close(self) -> None:
        del self._hooked
        self._capturer.close()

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
