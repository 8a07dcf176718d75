"""Loads a model's weights onto its devices, leaving out the modules that a job does not need."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import accelerate
import torch
from torch import Tensor, nn

from distcap.errors import DistcapError, FailureError
from distcap.job.schema import Job
from distcap.job.secrets import one_line
from distcap.model.loading.adapters import adapter_options, add_adapter
from distcap.model.loading.checkpoint import reading_unmapped, refuse_misfit, skipping_files
from distcap.model.loading.cpu import uses_onednn
from distcap.model.loading.devices import Placement, warn_of_offload
from distcap.model.loading.meta_model import DTYPES, loading_kwargs, quiet_transformers, text_config
from distcap.model.loading.pinning import refuse_changes
from distcap.model.loading.traced_model import TracedModel, model_keys
from distcap.model.sites.points import is_within_any
from distcap.storage.retry import retrying

_READ_THEIR_PARTS = ["MultiheadAttention", "TransformerEncoderLayer"]
"""These use their children's weights without calling them, so they are placed and fetched whole."""


class Unloaded(nn.Module):
    """Stands where a module was left out, so that the others keep their paths.

    The model's code may still read that module's settings, or initialise its parts. It finds them on the
    meta device, outside the module tree, where nothing is loaded into them.
    """

    def __init__(self, absent: nn.Module) -> None:
        super().__init__()
        vars(self)["_absent"] = absent

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._absent, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("the pass reached a module that was not loaded")


def absent(weight: Tensor, device: torch.device) -> nn.Parameter:
    """Like the weight in all but memory. Code that computes with it meets NaN."""
    nan = torch.full((), torch.nan if weight.is_floating_point() else 0, dtype=weight.dtype, device=device)
    return nn.Parameter(nan.expand(weight.shape), requires_grad=False)


def load_model(
    job: Job,
    traced: TracedModel,
    placement: Placement,
    unneeded: Sequence[str] = (),
    read: Callable[..., Any] | None = None,
) -> nn.Module:
    """Untuned, in evaluation mode, with the job's adapter. With no `unneeded` paths it is the whole model.

    `read` takes over from transformers once that has the files. The weights that it leaves out are `absent`,
    so the adapter is left to the caller.
    """
    keys, plan = model_keys(job), traced.plan
    options = adapter_options(keys)
    if plan.adapter is not None:
        refuse_changes("model.adapter", plan.adapter, options)
    folder = _offload_folder(placement)
    try:
        if keys.loader is None:
            model = _pretrained(job, traced, placement, list(unneeded), folder, read)
        else:
            model, unneeded = _dispatched(traced.module, placement, folder), ()
    except BaseException as error:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, torch.OutOfMemoryError):
            raise FailureError(
                f"{plan.name} does not fit on {placement.device}",
                remedy="Set run.layerwise=true, or run.device_map=auto.",
            ) from None
        if isinstance(error, Exception) and not isinstance(error, DistcapError):
            raise DistcapError(f"model: cannot load {plan.name} ({one_line(error)}).") from error
        raise
    if folder is not None:
        weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    if plan.adapter is not None and read is None:
        add_adapter(model, plan.adapter, options, list(unneeded), placement.device)
    warn_of_offload(model, placement)
    return model.eval().requires_grad_(False)


def input_device(model: nn.Module, placement: Placement) -> torch.device:
    """A map may put the whole model on any one of its devices, and then nothing moves a batch there."""
    homes = {weight.device for weight in model.parameters()}
    is_spread = len(homes) != 1 or any(hasattr(module, "_hf_hook") for module in model.modules())
    return placement.device if is_spread else homes.pop()


def _offload_folder(placement: Placement) -> str | None:
    """Each rank has its own, so that none reads what another is still writing."""
    if placement.device_map is None:
        return None
    try:
        if placement.offload_folder is not None:
            os.makedirs(placement.offload_folder, exist_ok=True)
        return tempfile.mkdtemp(prefix="distcap-offload-", dir=placement.offload_folder)
    except OSError as error:
        raise DistcapError(f"run.offload_folder: cannot make a folder there ({one_line(error)}).") from None


def _pretrained(
    job: Job,
    traced: TracedModel,
    placement: Placement,
    unneeded: list[str],
    folder: str | None,
    read: Callable[..., Any] | None,
) -> nn.Module:
    keys, plan = model_keys(job), traced.plan
    device_map: Any = placement.device_map or {"": placement.device}
    if isinstance(device_map, dict):
        device_map = {path: to for path, to in device_map.items() if not is_within_any(path, unneeded)}
    # Some versions of transformers choose sdpa for a soft-capped model, and silently leave the cap out.
    is_capped = getattr(text_config(traced.module), "attn_logit_softcapping", None)
    attention = "eager" if is_capped and keys.attention in (None, "sdpa") else keys.attention
    arguments = {
        "revision": plan.revision,
        "dtype": DTYPES[plan.dtype],
        "device_map": device_map,
        "max_memory": placement.max_memory,
        "offload_folder": folder,
        "output_loading_info": True,
        **({"attn_implementation": attention} if attention else {}),
        **loading_kwargs(keys),
    }
    kind = _without(type(traced.module), unneeded)
    if read is not None:
        kind = _subclass(kind, _load_pretrained_model=staticmethod(read))
    reading = reading_unmapped(traced.module) if _copies_weights(job, traced, placement) else nullcontext()
    with quiet_transformers(), skipping_files(unneeded), reading:
        request = lambda: kind.from_pretrained(plan.name, **arguments)  # noqa: E731
        model, report = retrying(f"loading {plan.name}", request, job.run.retry_seconds)
    refuse_misfit(plan.name, model, report)
    loaded: nn.Module = model
    for module in loaded.modules() if read else ():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_meta:
                setattr(module, name, absent(weight, placement.device))
    return loaded


def _copies_weights(job: Job, traced: TracedModel, placement: Placement) -> bool:
    """On the host. Otherwise a mapped checkpoint is best: a node's ranks share its pages."""
    dtype = DTYPES[traced.plan.dtype]
    converts = traced.module.checkpoint_dtype not in (None, dtype)
    return placement.device.type == "cpu" and (converts or (job.run.optimize and uses_onednn(dtype)))


def _without(kind: Any, unneeded: list[str]) -> Any:
    """A subclass that drops modules as it is built, which is before transformers reads any weight."""

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        for path in unneeded:
            self.set_submodule(path, Unloaded(self.get_submodule(path)))
        for prefix, module in self.named_modules():
            ties = getattr(module, "all_tied_weights_keys", {})
            for tie in list(ties.items()):
                if any(is_within_any(f"{prefix}.{end}".lstrip("."), unneeded) for end in tie):
                    del ties[tie[0]]

    return _subclass(kind, __init__=build) if unneeded else kind


def _subclass(kind: Any, **methods: object) -> Any:
    # transformers looks a class up by its name and module, to rename a checkpoint's weights.
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def _dispatched(model: nn.Module, placement: Placement, folder: str | None) -> nn.Module:
    device_map = placement.device_map
    if device_map is None:
        is_spread = any(hasattr(module, "_hf_hook") for module in model.modules())
        return model if is_spread else model.to(placement.device)
    if device_map == "auto":
        whole = [*_READ_THEIR_PARTS, *(getattr(model, "_no_split_modules", None) or [])]
        device_map = accelerate.infer_auto_device_map(model, placement.max_memory, whole)
    if device_map == {"": "disk"}:  # accelerate finds no weights under the empty path.
        device_map = {key.partition(".")[0]: "disk" for key in model.state_dict()}
    dispatched: nn.Module = accelerate.dispatch_model(
        model, device_map, offload_dir=folder, preload_module_classes=_READ_THEIR_PARTS
    )
    return dispatched
