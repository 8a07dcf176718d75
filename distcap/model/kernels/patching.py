"""Changes to a model that can be taken back, and the modules that are open to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import nn

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.loading.weights import Unloaded
from distcap.model.sites.structure import Block

LibraryPatches = dict[tuple[ModuleType, str, object], Any]
"""Values, by their library, name and owner."""

_held: ContextVar[LibraryPatches] = ContextVar("held")
_shared: dict[tuple[ModuleType, str], dict[object, Any]] = {}
"""The library's own value, and then that of each patch which is in force."""


def patch(undo: ExitStack, holder: Any, name: str, value: Any) -> None:
    if name in vars(holder):
        undo.callback(setattr, holder, name, vars(holder)[name])
    else:
        undo.callback(delattr, holder, name)
    setattr(holder, name, value)


def patch_library(undo: ExitStack, library: ModuleType, name: str, value: Any) -> None:
    """Engines share a library, and may close in any order."""
    key, held = (library, name, object()), _held.get({})
    held[key] = value
    undo.callback(held.pop, key)
    _install(*key, value)
    undo.callback(_uninstall, *key)


@contextmanager
def holding(held: LibraryPatches) -> Iterator[None]:
    """Library patches that are made meanwhile go into `held`, and are in force only within such a block."""
    token = _held.set(held)
    for key, value in held.items():
        _install(*key, value)
    try:
        yield
    finally:
        for key in held:
            _uninstall(*key)
        _held.reset(token)


def _install(library: ModuleType, name: str, owner: object, value: Any) -> None:
    _shared.setdefault((library, name), {None: getattr(library, name)})[owner] = value
    setattr(library, name, value)


def _uninstall(library: ModuleType, name: str, owner: object) -> None:
    values = _shared[library, name]
    del values[owner]
    setattr(library, name, next(reversed(values.values())))
    if len(values) == 1:
        del _shared[library, name]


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
