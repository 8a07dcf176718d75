"""The engine turns a shard's samples into batches of rows. This file chooses which one a job runs on."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics
from distcap.job.schema import Job
from distcap.model.loading.placement import LocalRank

_log = logging.getLogger(__name__)


class PendingRows(Protocol):
    """The rows of a batch, which may still be on their way from the device."""

    @property
    def indices(self) -> list[int]: ...
    @property
    def samples(self) -> Sequence[Sample]:
        """Those at `indices`, as they are to be stored: with `generation`, they now have their responses."""

    @property
    def nbytes(self) -> int: ...
    @property
    def padding(self) -> int: ...
    def wait(self) -> tuple[list[dict[str, NDArray[Any]]], Statistics]: ...


class Engine(Protocol):
    @property
    def description(self) -> str: ...
    @property
    def setup(self) -> dict[str, Any]:
        """`device`, `attention` and `optimisations`, for the rank's record."""

    def capture(self, samples: Sequence[Sample]) -> Iterator[PendingRows]:
        """Batches that cover each sample once, in any order. Called on the main thread."""

    def close(self) -> None: ...


@runtime_checkable
class SweepingEngine(Engine, Protocol):
    """It is faster with several shards at once, and has their rows only when all are through."""

    def fraction(self, samples: Sequence[Sample]) -> float:
        """What a shard takes of a sweep's memory."""

    def sweep(
        self, shards: Sequence[Sequence[Sample]], advanced: Callable[[float], None]
    ) -> Iterator[PendingRows]:
        """As `capture`, shard after shard. It often tells `advanced` the tokens' worth of work just done."""


def load_engine(job: Job, plan: Plan, local: LocalRank, at_hand: Sequence[Sample]) -> Engine:
    """With its weights loaded and its trial pass run."""
    if plan.model is None:
        return TokensOnly()
    from distcap.model.capturer import Capturer  # Imports torch, which a job that only tokenises can spare.
    from distcap.model.checks.trial import NotLayerwiseError
    from distcap.model.responder import Responder
    from distcap.model.sweeper import Sweeper
    from distcap.runtime.plan.planner import trial_samples

    with ExitStack() as on_error:
        capturer = on_error.enter_context(closing(Capturer(job, plan.model, plan.hooks, local)))
        if job.generation is not None:
            responder = Responder(capturer, plan, _decoder(job, plan), trial_samples(plan, at_hand))
            on_error.pop_all()
            return responder
        try:
            capturer.trial(trial_samples(plan, at_hand))
        except NotLayerwiseError as error:
            # Without a device map, nothing else keeps to run.max_memory.
            if job.run.layerwise != "auto" or (job.run.max_memory and job.run.device_map is None):
                raise
            _log.warning("Going on with run.layerwise=false: %s", error.problem)
        else:
            on_error.pop_all()
            return Sweeper(capturer) if capturer.hooked.streamed else capturer
    del capturer
    whole = job.model_copy(update={"run": job.run.model_copy(update={"layerwise": False})})
    return load_engine(whole, plan, local, at_hand)


def _decoder(job: Job, plan: Plan) -> Callable[[list[int]], str]:
    from distcap.data.stream.tokens.tokenizer import Tokenizer  # Slow to import.

    assert plan.data is not None and plan.data.tokens is not None
    tokens = plan.data.tokens
    return Tokenizer(tokens.tokenizer, tokens.revision, job).decode if tokens.tokenizer else lambda _: ""


@dataclass(frozen=True)
class NoRows:
    indices: list[int]
    samples: Sequence[Sample]
    nbytes: int = 0
    padding: int = 0

    def wait(self) -> tuple[list[dict[str, NDArray[Any]]], Statistics]:
        return [{}] * len(self.indices), {}


class TokensOnly:
    description = "no model"

    @property
    def setup(self) -> dict[str, Any]:
        return {}

    def capture(self, samples: Sequence[Sample]) -> Iterator[PendingRows]:
        yield NoRows(list(range(len(samples))), samples)

    def close(self) -> None:
        pass
