"""Lets PEFT see each block's weights as it adds an adapter, and learns what it does to them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.model.layerwise.quantised import is_packed

Rewrite = Callable[[Tensor], Tensor]
"""From a matrix of the checkpoint to the one that the adapter was trained beside."""


def _takes_out_a_product(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(("pissa", "olora"))


def adapter_obstacle(config: Any, quantiser: str | None) -> str | None:
    if getattr(config, "init_lora_weights", None) == "loftq" or getattr(config, "kasa_config", None):
        return "peft computes the model's own matrices anew for a LoftQ or KaSA adapter, which takes too long"
    if quantiser == "bitsandbytes" and _takes_out_a_product(config):
        return f"peft quantises the model's own matrices anew for a {config.init_lora_weights} adapter"
    return None


def _without_product(up: Tensor, down: Tensor, transposed: bool, weight: Tensor) -> Tensor:
    """In PEFT's own order of operations, and so with its bytes."""
    rest = (weight.float().t() if transposed else weight.float()) - up @ down
    return (rest.t() if transposed else rest).to(weight.dtype)


@contextmanager
def showing_weights(
    config: Any, load: Callable[[nn.Module], list[nn.Parameter]], rewrites: dict[nn.Parameter, Rewrite]
) -> Iterator[None]:
    """`load` brings in a module's block, and gives the module's matrices. `rewrites` is filled in.

    PiSSA and OLoRA subtract the adapter's first factors from each matrix. Those are kept, so that the
    decomposition is made once, and each load costs one thin product.
    """
    import peft

    tuner: Any = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    plain = tuner._create_and_replace

    def create(self: Any, config: Any, name: str, target: nn.Module, *place: Any, **options: Any) -> None:
        weights = [weight for weight in load(target) if not is_packed(weight)]
        before = [weight.data for weight in weights]
        subtracts = _takes_out_a_product(config) and len(weights) == 1
        for weight in weights:  # PEFT rounds the factors to the weight's dtype, and may write in place.
            weight.data = weight.data.to(torch.float32 if subtracts else weight.dtype, copy=True)
        plain(self, config, name, target, *place, **options)
        for weight, expected in zip(weights, before, strict=True):
            if subtracts:
                layer = getattr(place[1], place[0])
                up, down = (factors[name].weight.data for factors in (layer.lora_B, layer.lora_A))
                rewrites[weight] = partial(
                    _without_product, layer.scaling[name] * up, down.clone(), layer.fan_in_fan_out
                )
                expected = rewrites[weight](expected)
            weight.data = weight.data.to(expected.dtype)
            if not torch.equal(weight.data, expected):
                raise DistcapError(
                    "peft rewrites the model's own matrices for this adapter, in a way that cannot be "
                    "repeated as each block loads",
                    key="run.layerwise",
                    remedy="Set run.layerwise=false and run.device_map=auto, or merge the adapter.",
                )

    tuner._create_and_replace = create
    try:
        yield
    finally:
        tuner._create_and_replace = plain
