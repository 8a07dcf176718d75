"""A point is a place on a module's boundary where a tensor can be read or replaced."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

Side = Literal["input", "output"]

current_pass: ContextVar[object] = ContextVar("current_pass", default=None)
"""Tells apart passes that are under way together. What one of them attaches is for that one alone."""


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
    first_axis_to: int = 0
    """Where the first axis must go for the batch's to lead, as when residual streams are stacked in front."""
    call: int = 0
    calls: int = 1
    """Which of a shared module's calls in a pass is meant, and how many it has."""
    gain: str | None = None
    """The path of a weight that the tensor is multiplied by too."""
    plus: tuple["Point", ...] = ()
    """Earlier points whose tensors are added, where no module has the sum."""

    def read(self, tensor: Tensor) -> Tensor:
        if self.channels_first:
            tensor = tensor.movedim(1, -1)
        if self.first_axis_to:
            tensor = tensor.movedim(0, self.first_axis_to)
        if self.columns is not None:
            tensor = tensor[..., _column_index(self.columns, tensor.device)]
        return tensor if self.scale == 1 else tensor * self.scale

    def written(self, tensor: Tensor, new: Tensor) -> Tensor:
        """What the model must go on with, for `read` to give `new`."""
        new = new.to(tensor.dtype) if self.scale == 1 else (new / self.scale).to(tensor.dtype)
        if self.channels_first:
            new = new.movedim(-1, 1)
        if self.first_axis_to:
            new = new.movedim(self.first_axis_to, 0)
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
) -> ExitStack:
    """Until the stack is closed, `visit` gets the point's tensor in each pass, and may return a replacement.

    `first` puts it ahead of the visitors that the point has already, so that they see the replacement.
    """
    calls, earlier, owner = count(), dict[Point, Tensor](), current_pass.get()

    def keep(other: Point, tensor: Tensor) -> None:
        earlier[other] = tensor.clone()

    def replacement(tensor: Tensor) -> Tensor | None:
        if point.calls > 1 and next(calls) % point.calls != point.call:
            return None
        seen = point.read(tensor)
        gain = None if point.gain is None else attrgetter(point.gain)(model).to(seen.device)
        rest = (
            sum(earlier.pop(p).to(seen.device).reshape(seen.shape) for p in point.plus)
            if point.plus
            else None
        )
        seen = seen if gain is None else seen * gain
        seen = seen if rest is None else seen + rest
        # Autograd may keep what `visit` was given, and a write in place would spoil that.
        new = visit(seen.clone() if point.bypassed and torch.is_grad_enabled() else seen)
        if new is None:
            return None
        new = new if rest is None else new - rest
        return point.written(tensor, new if gain is None else new / gain)

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if owner not in (None, current_pass.get()):
            return None
        old = input_tensors(args, kwargs)[point.index]
        new = replacement(old)
        return None if new is None else (_swapped(args, old, new), _swapped(kwargs, old, new))

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        if owner not in (None, current_pass.get()):
            return None
        old = output_tensors(output)[point.index]
        new = replacement(old)
        return None if new is None else _swapped(output, old, new)

    module = model.get_submodule(point.module)
    with ExitStack() as hooks:
        for other in point.plus:
            hooks.enter_context(attach(model, other, partial(keep, other)))
        if point.side == "input":
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=first))
        else:
            hooks.enter_context(module.register_forward_hook(after, prepend=first))
        return hooks.pop_all()


def is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.") or not ancestor


def is_within_any(path: str, ancestors: Iterable[str]) -> bool:
    return any(is_within(path, ancestor) for ancestor in ancestors)
