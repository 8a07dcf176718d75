"""What a quantiser will do to a model that was traced without it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distcap.errors import DistcapError
from distcap.model.sites.points import Point

_BYPASSED = {"mxfp4": (".mlp.router", ".mlp.experts")}
"""By method, the modules whose weights its kernels use without calling them."""


def quantisation_of(model: nn.Module) -> Mapping[str, Any]:
    """The settings in its configuration. Empty for a model that is not quantised."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    return settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", {})


def last_weights_holder(model: nn.Module, final_norm: Point | str) -> str:
    """A module to load in any case. Quantisers spare the last weight, which must not become a block's."""
    paths = [name.rpartition(".")[0] for name, _ in model.named_parameters()]
    return final_norm.module if isinstance(final_norm, Point) and final_norm.module in paths else paths[-1]


def refuse_bypassed(hook: str, point: Point, model: nn.Module, model_name: str) -> None:
    """Also where this machine would dequantise of its own accord: the plan is for every rank."""
    settings = quantisation_of(model)
    method = settings.get("quant_method", "")
    if point.module.endswith(_BYPASSED.get(method, ())) and not settings.get("dequantize"):
        raise DistcapError(
            f"{hook!r} cannot be stored: the {method} kernels of {model_name} never call {point.module}",
            key="capture.hooks",
            remedy=f"Set model.kwargs.quantization_config={{quant_method: {method}, dequantize: true}}, "
            "which takes the memory of unquantised weights, or hook mlp_in.",
        )
