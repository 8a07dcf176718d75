"""Changes to a model that can be taken back, and the modules that are open to them."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import nn

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.loading.weights import Unloaded
from distcap.model.sites.structure import Block

_shared: dict[tuple[ModuleType, str], dict[object, Any]] = {}
"""The library's own value, and then that of each engine which is open."""


def patch(undo: ExitStack, holder: Any, name: str, value: Any) -> None:
    if name in vars(holder):
        undo.callback(setattr, holder, name, vars(holder)[name])
    else:
        undo.callback(delattr, holder, name)
    setattr(holder, name, value)


def patch_library(undo: ExitStack, library: ModuleType, name: str, value: Any) -> None:
    """Streams share a library, and may end in any order."""
    values, owner = _shared.setdefault((library, name), {None: getattr(library, name)}), object()

    def restore() -> None:
        del values[owner]
        setattr(library, name, next(reversed(values.values())))
        if len(values) == 1:
            del _shared[library, name]

    values[owner] = value
    undo.callback(restore)
    setattr(library, name, value)


def loaded_blocks(hooked: HookedModel) -> list[tuple[Block, nn.Module]]:
    blocks = hooked.structure.blocks if hooked.structure else []
    firsts = [block for block in blocks if block.entry.call == 0]  # A shared module comes once.
    modules = [(block, hooked.model.get_submodule(block.path)) for block in firsts]
    return [(block, module) for block, module in modules if not isinstance(module, Unloaded)]


def watched_points(hooked: HookedModel) -> set[tuple[str, str]]:
    """The module and side of each tensor that the job reads or replaces."""
    points = [hook.point for hook in hooked.hooks.values()]
    points += [hooked.splice.point] if hooked.splice else []
    points += hooked.edits.points if hooked.edits else []
    return {(point.module, point.side) for whole in points for point in (whole, *whole.plus)}


def _forward_name(module: nn.Module) -> str:
    """Under a device map `forward` is accelerate's: it moves inputs and weights, and calls the other."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def forward_of(module: nn.Module) -> Callable[..., Any]:
    forward: Callable[..., Any] = getattr(module, _forward_name(module))
    return forward


def has_own_forward(module: nn.Module) -> bool:
    """Whether it still runs the code of its class."""
    return getattr(forward_of(module), "__func__", None) is type(module).forward


def patch_forward(undo: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    patch(undo, module, _forward_name(module), forward)
