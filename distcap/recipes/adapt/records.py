"""What an adapt job stores: its plan, its training state, and its results."""

from typing import Any, Literal

from pydantic import Field

from distcap.format.plan.data_plan import DataPlan, LaneCounts
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.records import Natural, OutputRecord, VersionedRecord


class AdaptPlan(VersionedRecord):
    """adapt.json: what all adapters of one output have in common."""

    distcap: str
    fingerprint: str
    job: dict[str, Any]
    model: ModelPlan
    data: DataPlan
    tokenizer_files: dict[str, str] = Field(default_factory=dict)
    algorithm: Literal[1, 2] = 1
    """From 2, lanes make up what others leave the budget short of."""


class Evaluation(OutputRecord):
    """Means in nats over the validation split's tokens, each sequence's first aside."""

    step: Natural
    tokens: Natural
    """Trained on so far."""
    base_loss: float
    spliced_loss: float
    cross_entropy_increase: float
    kl: float


class DataPosition(OutputRecord):
    """Where the next training batch starts."""

    lane: Natural = 0
    cursor: dict[str, Any] | None = None
    budgets: list[Natural] | None = None
    """The lanes' own, once they make up for others."""
    ends: dict[int, tuple[LaneCounts, dict[str, Any] | None]] = Field(default_factory=dict)
    """What each lane has come to, and its cursor there."""


class TrainingState(VersionedRecord):
    """All of a checkpoint that is not a tensor."""

    step: Natural = 0
    tokens: Natural = 0
    seconds: float = 0
    """Spent on training steps, over all launches."""
    place: DataPosition = Field(default_factory=DataPosition)
    curve: list[Evaluation] = Field(default_factory=list)

    @property
    def is_evaluated(self) -> bool:
        return bool(self.curve) and self.curve[-1].step == self.step


class AdapterResult(VersionedRecord):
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
    def of(cls, adapter: str, state: TrainingState) -> "AdapterResult":
        return cls(
            adapter=adapter,
            **state.curve[-1].model_dump(exclude={"step", "tokens"}),
            training_minutes=state.seconds / 60,
            validation_curve=state.curve,
        )


class AdaptResults(VersionedRecord):
    """results.json."""

    job: dict[str, Any]
    lora_ranks: dict[int, AdapterResult]
