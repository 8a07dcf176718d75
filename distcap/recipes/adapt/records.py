"""What an adapt job stores: its plan, its progress, and its results."""

from typing import Any

from pydantic import Field

from distcap.store.data_plan import DataPlan
from distcap.store.model_plan import ModelPlan
from distcap.store.records import Natural, Record, Versioned


class AdaptPlan(Versioned):
    """adapt.json: what every adapter of one output shares."""

    distcap: str
    fingerprint: str
    job: dict[str, Any]
    model: ModelPlan
    data: DataPlan


class Evaluation(Record):
    """Means in nats over the validation split's tokens, each sequence's first aside."""

    step: Natural
    tokens: Natural
    """Trained on so far."""
    base_loss: float
    spliced_loss: float
    cross_entropy_increase: float
    kl: float


class Place(Record):
    """Where the training split stands."""

    lane: Natural = 0
    cursor: dict[str, Any] | None = None


class Progress(Versioned):
    """All of a checkpoint that is not a tensor."""

    step: Natural = 0
    tokens: Natural = 0
    seconds: float = 0
    """Spent on training steps, over all launches."""
    place: Place = Field(default_factory=Place)
    curve: list[Evaluation] = Field(default_factory=list)

    @property
    def is_evaluated(self) -> bool:
        return bool(self.curve) and self.curve[-1].step == self.step


class Result(Versioned):
    """One finished adapter. The losses are those of the curve's last point."""

    adapter: str
    """Its folder, inside the output."""
    base_loss: float
    spliced_loss: float
    cross_entropy_increase: float
    kl: float
    training_minutes: float
    validation_curve: list[Evaluation]

    @classmethod
    def of(cls, adapter: str, progress: Progress) -> "Result":
        return cls(
            adapter=adapter,
            **progress.curve[-1].model_dump(exclude={"step", "tokens"}),
            training_minutes=progress.seconds / 60,
            validation_curve=progress.curve,
        )


class Results(Versioned):
    """results.json."""

    job: dict[str, Any]
    lora_ranks: dict[int, Result]
