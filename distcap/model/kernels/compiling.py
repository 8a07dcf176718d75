"""`run.compile`: the blocks through `torch.compile`, with hooks left outside the graphs.

Traced, a hook would force a new graph for each pass, since each pass attaches its own. Worse, a graph that
was traced without a hook would be reused for a block that has one. So a hooked module gets a class whose
calls the compiler does not enter. Graphs are guarded by class: blocks that are hooked alike share theirs.
"""

import os
import platform
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
import xxhash
from torch import nn

from distcap.errors import DistcapError
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.kernels.patching import forward_of, has_own_forward, loaded_blocks, patch, patch_forward
from distcap.model.loading.cpu import instruction_sets

_GRAPHS_A_FUNCTION = 64
"""One for each way in which blocks differ or are hooked. Past torch's 8, a function runs uncompiled."""


@cache
def _untraced(kind: Any) -> type[nn.Module]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return kind.__call__(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


@cache
def _delegating(kind: Any) -> type[nn.Module]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tuned_forward(*args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _set_class(undo: ExitStack, module: nn.Module, kind: type[nn.Module]) -> None:
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = kind


def _move_forward_to_class(part: nn.Module, undo: ExitStack) -> None:
    """A `forward` that is set on an instance is guarded by identity, so each block would be compiled anew.

    accelerate's wrapper just goes: the block's own has already moved the input to the one device.
    """
    if not has_own_forward(part):
        patch(undo, part, "tuned_forward", forward_of(part))
        _set_class(undo, part, _delegating(cast(Any, type(part))))
    for name in ("forward", "_hf_hook"):
        if name in vars(part):
            undo.callback(setattr, part, name, vars(part).pop(name))


def _compiled(module: nn.Module) -> Callable[..., Any]:
    # Dynamic from the first call, so that the trial checks the very graphs that the job will run.
    # Deterministic, or a GPU's reductions would be chosen by timing, and a rerun's bytes could differ.
    from torch._inductor import list_options

    options: dict[str, Any] = {"deterministic": True} if "deterministic" in list_options() else {}
    return torch.compile(forward_of(module), dynamic=True, options=options)


def _is_composite(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_on_one_device(block: nn.Module) -> bool:
    devices = {weight.device for weight in block.parameters()}
    return len(devices) == 1 and torch.device("meta") not in devices


def _leave_untraced(module: nn.Module, undo: ExitStack) -> None:
    if _is_composite(module) and has_own_forward(module):
        patch_forward(undo, module, _compiled(module))
    _set_class(undo, module, _untraced(cast(Any, type(module))))


def _run_block(
    compiled: Callable[..., Any], traced: set[nn.Module], undo: ExitStack, /, *args: Any, **kwargs: Any
) -> Any:
    """It looks for hooks in every pass, so that none is missed, whoever attached it."""
    for module in [module for module in traced if module._forward_hooks or module._forward_pre_hooks]:
        traced.remove(module)
        _leave_untraced(module, undo)
    return compiled(*args, **kwargs)


def use_this_cpus_cache() -> None:
    """torch builds for the CPU at hand, but leaves that out of its cache's keys, and nodes share folders.

    The variable stays set, as it does when torch chooses the folder: graphs compile all through a job.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    capability = torch.backends.cpu.get_cpu_capability().replace(" ", "")
    name = f"{platform.machine()}-{capability}-{xxhash.xxh32_hexdigest(instruction_sets().encode())}"
    if (folder := Path(cache_dir())).name != name:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / name)


def compile_blocks(hooked: HookedModel, undo: ExitStack) -> bool:
    blocks = [block for _, block in loaded_blocks(hooked)]
    if not blocks:
        raise DistcapError(f"the job runs no transformer block of {hooked.name}, and only those compile")
    resident = list(filter(_is_on_one_device, blocks))
    if not resident:
        raise DistcapError(
            "every block is offloaded or split, and only those that stay on one device compile"
        )
    use_this_cpus_cache()
    # Imported here, as they take a second.
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    undo.enter_context(config.patch(cache_size_limit=_GRAPHS_A_FUNCTION))
    # Or a trial whose tokens happen to number as many as a width would tie the two together.
    undo.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    for block in resident:
        parts = set(block.modules()) - {block}
        # Another optimisation's wrapper, such as a narrowed MLP's, reads the state of the pass.
        wrapped = {part for part in parts if _is_composite(part) and not has_own_forward(part)}
        for part in parts:
            (_leave_untraced if part in wrapped else _move_forward_to_class)(part, undo)
        later = undo.enter_context(ExitStack())  # For what passes will change, which is undone first.
        patch_forward(undo, block, partial(_run_block, _compiled(block), parts - wrapped, later))
    return True
