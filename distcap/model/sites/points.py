"""A point is a place on a module's boundary where a tensor can be read or replaced."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Side = Literal["input", "output"]


@dataclass(frozen=True)
class Point:
    module: str
    side: Side
    index: int = 0
    """Which of that side's tensors."""
    columns: tuple[int, ...] | None = None
    """The site's part of a fused projection."""
    scale: float = 1.0
    """What the model multiplies the tensor by before it adds it to the residual."""
    channels_first: bool = False
    bypassed: bool = False
    """The model also uses the tensor beside this module, so only a write in place replaces it."""

    def read(self, tensor: Tensor) -> Tensor:
        if self.channels_first:
            tensor = tensor.movedim(1, -1)
        if self.columns is not None:
            tensor = tensor[..., _column_index(self.columns, tensor.device)]
        return tensor if self.scale == 1 else tensor * self.scale

    def written(self, tensor: Tensor, new: Tensor) -> Tensor:
        """What the model must go on with, for `read` to give `new`."""
        new = new.to(tensor.dtype) if self.scale == 1 else (new / self.scale).to(tensor.dtype)
        if self.columns is not None:
            whole = tensor.clone()
            whole[..., _column_index(self.columns, tensor.device)] = new
            return whole
        return tensor.copy_(new) if self.bypassed else new


@cache
def _column_index(columns: tuple[int, ...], device: torch.device) -> slice | Tensor:
    if columns[-1] - columns[0] + 1 == len(columns):
        return slice(columns[0], columns[-1] + 1)
    with torch.inference_mode(False):  # Kept for later passes, which may need gradients.
        return torch.tensor(columns, device=device)


def input_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    named = sorted(kwargs, key=lambda name: name != "hidden_states")
    return [item for item in (*args, *(kwargs[name] for name in named)) if isinstance(item, Tensor)]


def output_tensors(output: Any) -> list[Tensor]:
    """Blocks return a bare tensor, a tuple or a mapping, by family and version."""
    if isinstance(output, Mapping):
        output = list(output.values())
    items = output if isinstance(output, list | tuple) else [output]
    return [item for item in items if isinstance(item, Tensor)]


def _swapped(holder: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(holder, Mapping):
        kind: Any = type(holder)
        return kind(**{key: new if item is old else item for key, item in holder.items()})
    if isinstance(holder, list | tuple):
        return type(holder)(new if item is old else item for item in holder)
    return new


def attach(
    model: nn.Module, point: Point, visit: Callable[[Tensor], Tensor | None], *, first: bool = False
) -> RemovableHandle:
    """Call `visit` with the point's tensor in each pass. A tensor that it returns replaces that one.

    `first` puts it ahead of the visitors that the point has already, so that they see the replacement.
    """

    def replacement(tensor: Tensor) -> Tensor | None:
        seen = point.read(tensor)
        # Autograd may keep what `visit` was given, and a write in place would spoil that.
        new = visit(seen.clone() if point.bypassed and torch.is_grad_enabled() else seen)
        return None if new is None else point.written(tensor, new)

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        old = input_tensors(args, kwargs)[point.index]
        new = replacement(old)
        return None if new is None else (_swapped(args, old, new), _swapped(kwargs, old, new))

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        old = output_tensors(output)[point.index]
        new = replacement(old)
        return None if new is None else _swapped(output, old, new)

    module = model.get_submodule(point.module)
    if point.side == "input":
        return module.register_forward_pre_hook(before, with_kwargs=True, prepend=first)
    return module.register_forward_hook(after, prepend=first)


def is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.") or not ancestor


def is_within_any(path: str, ancestors: Iterable[str]) -> bool:
    return any(is_within(path, ancestor) for ancestor in ancestors)
