"""What a model takes, which part of it reads images or sound, and a blank input to trace that with."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from distcap.format.plan.model_plan import Modality

_MODALITIES: dict[str, Modality] = {
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}
MEDIA_INPUT = "media"
"""The name of a batch's input where that is a processor's output, and so goes to the tower."""

_USUAL_IMAGE_SIZE = 224
_TRACED_SAMPLES = 12_000


def tower_of(model: nn.Module) -> nn.Module:
    """CLIP's and SigLIP's vision tower, Whisper's encoder, or else the whole model."""
    if all(hasattr(model, name) for name in ("vision_model", "get_text_features")):
        return model.get_submodule("vision_model")
    if "decoder_input_ids" in inspect.signature(type(model).forward).parameters and _modality(model):
        encoder: nn.Module = model.get_encoder()  # type: ignore[operator]
        return encoder
    return model


def _modality(model: nn.Module) -> Modality | None:
    return _MODALITIES.get(str(getattr(model, "main_input_name", "")))


def modality_of(model: nn.Module) -> Modality:
    """Only transformers' models tell. A loader's own module takes tokens, or arrays if the job says so."""
    if not hasattr(model, "main_input_name"):
        return "tokens"
    return _modality(model) or _modality(tower_of(model)) or "tokens"


def blank_input(model: nn.Module) -> Tensor:
    """For two samples, of the size that the configuration names."""
    tower = tower_of(model)
    config: Any = getattr(tower, "config", None)
    if modality_of(model) == "images":
        size = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
        sides = (size, size) if isinstance(size, int) else size
        return torch.zeros(2, getattr(config, "num_channels", 3), *sides)
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)
    return torch.zeros(2, _TRACED_SAMPLES)
