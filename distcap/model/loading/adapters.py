"""Puts a PEFT adapter into a model that may be only partly loaded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.format.plan.model_plan import Pinned
from distcap.job.keys.model import ModelKeys
from distcap.job.secrets import one_line
from distcap.model.sites.points import is_within_any

_SAVED_PREFIX = "base_model.model."


def adapter_options(keys: ModelKeys) -> dict[str, Any]:
    """Where an adapter's files come from. A subfolder is the model's alone."""
    return {key: value for key, value in keys.hub_options.items() if key != "subfolder"}


def adapter_config(adapter: Pinned, options: Mapping[str, Any]) -> Any:
    require_extra("peft", "model.adapter")
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision, **options)
    except Exception as error:
        raise DistcapError(f"model.adapter: peft cannot read {adapter.name} ({one_line(error)}).") from error
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "layer_replication", None):
        raise DistcapError(
            f"model.adapter: {adapter.name} adds tokens or blocks to the model, so rows would not line up "
            "with the input. Use an adapter that only changes weights, such as LoRA."
        )
    return config


def add_adapter(
    model: nn.Module,
    adapter: Pinned,
    options: Mapping[str, Any],
    unloaded: list[str],
    device: torch.device,
    injecting: Callable[[Any], AbstractContextManager[object]] = nullcontext,
) -> None:
    """In place, so that modules keep their paths. It is not merged: bfloat16 would round much of it away.

    `injecting` gets the adapter's configuration, and lasts while PEFT makes its layers.
    """
    config = adapter_config(adapter, options)
    import peft

    try:
        saved = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision, **options)
        weights = _renamed(saved, model)
        weights = {key: tensor for key, tensor in weights.items() if not is_within_any(key, unloaded)}
        if saved and not weights:
            return  # It only changes what comes after the last hook.
        config.inference_mode = True
        with _seeded(device), injecting(config):
            peft.inject_adapter_in_model(config, model)
        _make_room(model, device)
        report: Any = peft.set_peft_model_state_dict(model, weights)
    except DistcapError:
        raise
    except Exception as error:
        raise DistcapError(
            f"model.adapter: {adapter.name} does not fit the model ({one_line(error)})."
        ) from error
    missing = [key for key in report.missing_keys if "default" in key.split(".")]
    # A task head that was trained with the adapter is no part of an encoder.
    unused = [key for key in report.unexpected_keys if hasattr(model, key.partition(".")[0])]
    if missing or unused:
        problem = f"it has no weight for {missing[0]}" if missing else f"nothing takes its {unused[0]}"
        raise DistcapError(f"model.adapter: {adapter.name} does not fit the model: {problem}.")
    model.eval()


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Fast PiSSA changes the model's weights by a randomised SVD, which must be the same on every rank."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(0)
        yield


def _renamed(saved: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """An adapter may have been trained on the model with its head, or without."""
    base = getattr(model, "base_model_prefix", "")
    renamed = {}
    for key, tensor in saved.items():
        key = key.removeprefix(_SAVED_PREFIX)
        first, _, rest = key.partition(".")
        if not hasattr(model, first):
            if first == base:
                key = rest
            elif hasattr(getattr(model, base, None), first):
                key = f"{base}.{key}"
        renamed[key] = tensor
    return renamed


def _make_room(model: nn.Module, fallback: torch.device) -> None:
    """In float32, as PEFT holds an adapter. Beside an offloaded layer, it stays where that layer runs."""
    for layer in model.modules():
        base = getattr(layer, "base_layer", None)
        for child in layer.children() if base is not None else ():
            if child is not base:
                child.float()
                if any(weight.is_meta for weight in child.parameters()):
                    child.to_empty(device=fallback)
