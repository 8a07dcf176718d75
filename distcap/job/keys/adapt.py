"""The `adapt` section of a job."""

from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from distcap.job.keys.fields import PositiveCount, Section, listed
from distcap.job.site_names import layer_spans

T = TypeVar("T")

LoraGroup = Literal["attn", "mlp", "both", "pre-mlp", "gate", "up"]


def _as_layers(value: object) -> list[str]:
    layers = [str(item) for item in listed(value)]
    for layer in layers:
        if layer_spans(layer) is None:
            raise ValueError(f"{layer!r} is not a layer. Write 6, -1, 0-3, '*', or a list of those")
    return layers


def _each_once(items: list[T]) -> list[T]:
    return list(dict.fromkeys(items))


class AdaptKeys(Section):
    layers: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_layers)] = Field(default=["*"])
    """The blocks that get adapters: `6`, `-1`, `0-3`, `*`, or a list of those."""
    group: LoraGroup = "both"
    """Which of their projections: `attn`, `mlp`, `both`, `pre-mlp` (gate and up), `gate` or `up`."""
    lora_ranks: Annotated[
        list[PositiveCount], Field(min_length=1), BeforeValidator(listed), AfterValidator(_each_once)
    ] = Field(default=[16])
    """One adapter is trained for each. More may be added to an output later."""
    lr: Annotated[float, Field(gt=0)] = 5e-5
    """AdamW's learning rate."""
    clip: Annotated[float, Field(gt=0)] = 1.0
    """The largest norm of a step's gradient."""
    batch_size: PositiveCount = 8
    """Sequences a step, over all ranks together."""
    eval_every: PositiveCount = 100
    """Steps between evaluations on the validation split. Each also writes a checkpoint."""
    trackers: Annotated[
        list[Literal["tensorboard", "wandb"]], BeforeValidator(listed), AfterValidator(_each_once)
    ] = Field(default_factory=list)
    """Where to send metrics: `tensorboard`, `wandb` or both."""
