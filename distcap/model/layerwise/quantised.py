"""Quantised weights a block at a time: which methods allow it, what they weigh, and what they leave."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from distcap.model.sites.quantised import quantisation_of

_FP8_FROM = (8, 9)
"""On an older GPU, and on a CPU, transformers dequantises."""


def method_of(model: nn.Module) -> str | None:
    settings = quantisation_of(model)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"  # Older checkpoints do not name it.
    method = settings.get("quant_method", "an unknown method") if settings else None
    return getattr(method, "value", method)


def quantiser_obstacle(model: nn.Module, name: str, kwargs: Mapping[str, Any]) -> str | None:
    """Others rework or repack the model once all of it has loaded."""
    method = "GGUF" if "gguf_file" in kwargs else method_of(model)
    if method in (None, "bitsandbytes"):
        return None
    if method not in ("fp8", "mxfp4"):
        return f"{name} is quantised with {method}, whose quantiser loads the whole model at once"
    if quantisation_of(model).get("dequantize") or (method == "fp8" and "quantization_config" not in kwargs):
        return None
    return (
        f"{name} is quantised with {method} as it loads, unless model.kwargs.quantization_config is "
        f"{{quant_method: {method}, dequantize: true}}"
    )


def bytes_an_element(model: nn.Module, holder: nn.Module, device: torch.device) -> float | None:
    """Of a matrix of that module in a block, with its scales. None if it has the model's dtype."""
    method, settings = method_of(model), quantisation_of(model)
    if method == "bitsandbytes" and (type(holder) is nn.Linear or isinstance(holder, Conv1D)):
        return 1 if settings.get("load_in_8bit") else 1 / 2 + 4 / 64
    if method == "fp8" and device.type == "cuda" and not settings.get("dequantize"):
        return 1 if torch.cuda.get_device_capability(device) >= _FP8_FROM else None
    return None


def is_packed(weight: Tensor) -> bool:
    """Whether the parameter holds more than its data, such as its scales, and so must be moved whole."""
    return type(weight) not in (Tensor, nn.Parameter)


def forget_packed(layer: Any) -> None:
    """bitsandbytes' layers keep references of their own to a weight and its scales."""
    if hasattr(layer, "quant_state"):
        layer.quant_state = None
    if hasattr(getattr(layer, "state", None), "SCB"):
        layer.state.CB = layer.state.SCB = None
