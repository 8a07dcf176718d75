"""The model as the stages see it: loaded when first needed, and absent if the job only tokenises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics
from distcap.job.schema import Job
from distcap.model.placement import LocalRank
from distcap.runtime.stages import Capture

if TYPE_CHECKING:
    from distcap.model.capturer import Capturer


@dataclass(frozen=True)
class _TokensOnly:
    indices: list[int]
    nbytes: int = 0
    padding: int = 0

    def wait(self) -> tuple[list[dict[str, NDArray[Any]]], Statistics]:
        return [{}] * len(self.indices), {}


def _no_capture(samples: Sequence[Sample]) -> Iterator[_TokensOnly]:
    yield _TokensOnly(list(range(len(samples))))


class Engine:
    def __init__(self, job: Job, local: LocalRank, note: Callable[[str], None]) -> None:
        self._job, self._local, self._note = job, local, note
        self._capturer: Capturer | None = None

    def load(self, plan: Plan, at_hand: Sequence[Sample]) -> Capture:
        """Load the model and run its trial pass, unless that is done."""
        if plan.model is None:
            return _no_capture
        if self._capturer is None:
            from distcap.model.capturer import Capturer
            from distcap.runtime.planning import trial_samples

            self._capturer = Capturer(self._job, plan.model, plan.hooks, self._local)
            self._capturer.trial(trial_samples(plan, at_hand))
            self._note(f"{plan.model.name}: {self._capturer.description}")
        return self._capturer.capture

    def close(self) -> None:
        if self._capturer is not None:
            self._capturer.close()
            self._capturer = None
