"""The engine for `generation`: a shard's responses are written first, and then captured like any text."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.model.capture.batch import CapturedBatch
from distcap.model.capturer import Capturer
from distcap.model.generation.batching import capacity_of, prompt_batches
from distcap.model.generation.endings import Decode
from distcap.model.generation.generator import Generator
from distcap.model.generation.steps import Way
from distcap.model.generation.trial import GenerationTrial

_log = logging.getLogger(__name__)


class Responder:
    """It takes a shard as a sweep, since that lets a signal stop it between any two steps."""

    def __init__(self, capturer: Capturer, plan: Plan, decode: Decode, probes: Sequence[Sample]) -> None:
        """It runs the capturer's trial too."""
        assert plan.data is not None and plan.data.tokens is not None
        hooked, self._capturer = capturer.hooked, capturer
        self._generator = Generator(hooked, plan.data.tokens, plan.rows, decode)
        trial = capturer.attempt(partial(GenerationTrial, hooked, probes[0].prompt), probes[:1])
        assert trial is not None
        capturer.trial(probes)
        with self._generator.settings():
            self._way: Way = trial.way()
        self._capacity = capacity_of(
            hooked,
            capturer.gpu_room(),
            pads=self._way == "padded",
            alone_beyond=self._generator.rotary_switch,
        )

    @property
    def description(self) -> str:
        return f"{self._capturer.description}; generating up to {self._capacity.sequences} responses at once"

    @property
    def setup(self) -> dict[str, Any]:
        return self._capturer.setup

    def fraction(self, samples: Sequence[Sample]) -> float:
        return 1.0

    def capture(self, samples: Sequence[Sample]) -> Iterator[CapturedBatch]:
        return self.sweep([samples], lambda _: None)

    def sweep(
        self, shards: Sequence[Sequence[Sample]], advanced: Callable[[float], None]
    ) -> Iterator[CapturedBatch]:
        for samples in shards:
            yield from self._capturer.capture(self._answered(samples, advanced))

    def close(self) -> None:
        del self._generator
        self._capturer.close()

    def _answered(self, samples: Sequence[Sample], advanced: Callable[[float], None]) -> list[Sample]:
        def respond(indices: list[int], batch: list[Sample]) -> dict[int, Sample]:
            return dict(zip(indices, self._generator.respond(batch, self._way, advanced), strict=True))

        done: dict[int, Sample] = {}
        for answered in self._capturer.in_batches(samples, self._batches, respond, self._halve_cache):
            done |= answered
        return [done[index] for index in range(len(samples))]

    def _batches(self, samples: Sequence[Sample]) -> Iterator[list[int]]:
        lengths = [len(sample.prompt) for sample in samples]
        return prompt_batches(lengths, self._generator.new_tokens, self._capacity)

    def _halve_cache(self, failed: Sequence[Sample]) -> None:
        """A limit on the responses instead would hold back the short prompts too."""
        tokens = len(failed) * max(sample.length for sample in failed) // 2
        self._capacity = self._capacity._replace(tokens=tokens)
        _log.warning("Out of memory: going on with a cache of %d tokens.", tokens)
