"""Chooses the projections that get adapters from the model's sites, and puts peft's LoRA on them."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from distcap.errors import DistcapError, reported_under
from distcap.job.keys.adapt import AdaptKeys, LoraGroup
from distcap.model.loading.traced_model import TracedModel
from distcap.model.sites.choosing import layers_named
from distcap.model.sites.points import Point
from distcap.model.sites.structure import Block

Targets = dict[str, set[int] | None]
"""By module path: the columns of its output that may change, or None for all."""

# Each site is a projection's output, or for attn_z and mlp_hidden its input.
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_z")
_MLP = ("mlp_gate", "mlp_up", "mlp_hidden")
_SITES: dict[LoraGroup, tuple[str, ...]] = {
    "attn": _ATTENTION,
    "mlp": _MLP,
    "both": _ATTENTION + _MLP,
    "pre-mlp": ("mlp_gate", "mlp_up"),
    "gate": ("mlp_gate",),
    "up": ("mlp_up",),
}
_SAVED_FILES = ("adapter_config.json", "adapter_model.safetensors")


def choose_targets(keys: AdaptKeys, traced: TracedModel) -> Targets:
    assert traced.structure is not None
    targets: Targets = {}
    for layer in _layers(keys.layers, traced):
        for point in _points(traced.structure.blocks[layer], keys.group, traced.name):
            columns = targets.get(point.module, set())
            targets[point.module] = (
                None if columns is None or not point.columns else columns | {*point.columns}
            )
    return targets


def _layers(specs: list[str], traced: TracedModel) -> list[int]:
    assert traced.structure is not None
    blocks = len(traced.structure.blocks)
    with reported_under("adapt.layers"):
        return sorted({layer for spec in specs for layer in layers_named(spec, spec, blocks, traced.name)})


def _points(block: Block, group: LoraGroup, model: str) -> Iterator[Point]:
    for site in _SITES[group]:
        found = block.sites[site]
        if site == "mlp_up" and isinstance(found, str):
            found = block.sites["mlp_gate"]  # An MLP without a gate has one projection that is both.
        if isinstance(found, str):
            raise DistcapError(
                f"adapt.group: {group} does not suit {block.path} of {model}: {found}. "
                "Choose another group, or other layers."
            )
        yield found


class Lora:
    """It changes the model in place, until `remove`. The model's own weights are never written to."""

    def __init__(self, model: Any, targets: Targets, rank: int, seed: int, revision: str | None) -> None:
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            revision=revision,
            r=rank,
            lora_alpha=rank,
            target_modules=list(targets),
            fan_in_fan_out=any(isinstance(model.get_submodule(path), Conv1D) for path in targets),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._wrapped: Any = peft.get_peft_model(model, config)
        self.layers = nn.ModuleList(model.get_submodule(path) for path in targets)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for path, columns in targets.items():
            if columns is not None:
                _mask_gradient(model.get_parameter(f"{path}.lora_B.default.weight"), columns)

    def disabled(self) -> AbstractContextManager[None]:
        off: AbstractContextManager[None] = self._wrapped.disable_adapter()
        return off

    def files(self) -> dict[str, bytes]:
        """As peft saves them, by name."""
        with tempfile.TemporaryDirectory() as folder:
            self._wrapped.save_pretrained(folder, save_embedding_layers=False)
            return {name: Path(folder, name).read_bytes() for name in _SAVED_FILES}

    def remove(self) -> None:
        self._wrapped.unload()


def _mask_gradient(weight: nn.Parameter, columns: set[int]) -> None:
    """In a fused projection, the rest of `[outputs, rank]` starts at zero, and gets no gradient."""
    mask = weight.new_zeros(len(weight), 1)
    mask[sorted(columns)] = 1
    weight.register_hook(lambda gradient: gradient * mask)
