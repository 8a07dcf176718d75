"""What a model takes, which part of it reads images or sound, and a blank input to trace that with."""

import inspect
from typing import Any

from torch import nn

from distcap.format.plan.model_plan import Modality

Shape = tuple[int, ...]

MEDIA_INPUT = "media"
"""The name of a batch's input where that is a processor's output, and so goes to the tower."""

_MODALITIES: dict[str, Modality] = {
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}
_USUAL_IMAGE_SIZE = 224
_TRACED_SAMPLES = 12_000


def tower_of(model: nn.Module) -> nn.Module:
    """CLIP's and SigLIP's vision tower, Whisper's encoder, or else the whole model."""
    if hasattr(model, "get_text_features") and hasattr(model, "vision_model"):
        return model.get_submodule("vision_model") if _takes(model, "pixel_values") else model
    if _modality(model) and _takes(model, "decoder_input_ids"):
        encoder: nn.Module = model.get_encoder()  # type: ignore[operator]
        return encoder
    return model


def _takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters


def _modality(model: nn.Module) -> Modality | None:
    return _MODALITIES.get(str(getattr(model, "main_input_name", "")))


def modality_of(model: nn.Module) -> Modality:
    """Only transformers' models tell. A loader's own module takes tokens, or arrays if the job says so."""
    if not hasattr(model, "main_input_name"):
        return "tokens"
    return _modality(model) or _modality(tower_of(model)) or "tokens"


def traced_shape(model: nn.Module, given: Shape | None) -> Shape:
    """Of one blank input: the processor's if that is known, or else the configuration's."""
    if given is not None and len(given) > 1:  # A waveform may have any length, and a short one is quick.
        return given
    config: Any = getattr(tower_of(model), "config", None)
    if modality_of(model) == "images":
        size = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        return config.max_length, config.num_mel_bins
    return (_TRACED_SAMPLES,)
