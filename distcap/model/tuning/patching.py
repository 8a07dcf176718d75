"""Changes to a model that can be taken back, and the modules that are open to them."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from distcap.model.sites.structure import Block
from distcap.model.subject import Subject
from distcap.model.weights.loading import Unloaded


def patch(undo: ExitStack, holder: Any, name: str, value: Any) -> None:
    if name in vars(holder):
        undo.callback(setattr, holder, name, vars(holder)[name])
    else:
        undo.callback(delattr, holder, name)
    setattr(holder, name, value)


def loaded_blocks(subject: Subject) -> list[tuple[Block, nn.Module]]:
    blocks = subject.structure.blocks if subject.structure else []
    modules = [(block, subject.model.get_submodule(block.path)) for block in blocks]
    return [(block, module) for block, module in modules if not isinstance(module, Unloaded)]


def is_free(module: nn.Module) -> bool:
    """accelerate's device hooks live in a module's `forward`, which must then stay."""
    return not hasattr(module, "_hf_hook")
