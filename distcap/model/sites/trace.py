"""Records one pass: every module call, and which operation made each tensor from which others."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from distcap.model.sites.meta_dispatch import run_with_meta_weights
from distcap.model.sites.points import Point, Side, input_tensors, output_tensors

TRACED_SHAPE = (2, 11)
"""Sequences and tokens. Few models have eleven heads, so no other axis is taken for the tokens'."""


@dataclass(eq=False)
class Value:
    """The result of one operation. Its views and plain copies are the same value."""

    op: str
    """Such as `add` or `mm`. Empty for weights and inputs."""
    step: int
    shape: tuple[int, ...]
    inputs: list["View"] = field(default_factory=list)
    constants: tuple[Any, ...] = ()
    """The operation's other arguments."""
    strides: tuple[int, ...] = ()


class View(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    whole: bool
    """All of the value, in its own order."""

    def columns(self) -> set[int]:
        """Those of the value's last axis that this view touches."""
        width = self.value.shape[-1]
        # An axis that steps by whole rows touches no further column.
        steps = zip(self.shape, self.strides, strict=True)
        shape = [size if stride % width else min(size, 1) for size, stride in steps]
        cells = torch.arange(math.prod(self.value.shape)).as_strided(shape, self.strides, self.offset)
        return set((cells % width).unique().tolist())


@dataclass(eq=False)
class Call:
    path: str
    module: nn.Module
    start: int
    inputs: list[View]
    end: int = 0
    outputs: list[View] = field(default_factory=list)

    def spans(self, step: int) -> bool:
        return self.start <= step <= self.end


class Trace(TorchDispatchMode):
    def __init__(self, compute: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        """In the order of their starts."""
        self.calls_of: dict[str, list[Call]] = defaultdict(list)
        self.values: list[Value] = []
        self.rows: tuple[int, ...] = TRACED_SHAPE
        """The samples, and the positions that each has in the model's blocks."""
        self._compute, self._step = compute, 0
        # A weak reference frees a tensor's memory, but keeps its address from being used again.
        self._held: dict[StorageWeakRef, Value] = {}
        self._open: list[Call] = []

    @classmethod
    def of(
        cls, model: nn.Module, run: Callable[[], object], compute: Callable[..., Any] = run_with_meta_weights
    ) -> "Trace":
        trace = cls(compute)
        with ExitStack() as stack:
            for path, module in model.named_modules():
                before = partial(trace._enter, path)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(trace._leave))
            # Outside inference mode, torch breaks composite operations into a few basic ones.
            with torch.inference_mode(False), torch.no_grad(), trace:
                run()
        if trace.calls and (tower := trace.calls[0]).module is not model:
            trace.calls.insert(0, Call("", model, 0, tower.inputs, trace._step, tower.outputs))
        return trace

    def view_at(self, point: Point) -> View:
        call = self.calls_of[point.module][point.call]
        return (call.inputs if point.side == "input" else call.outputs)[point.index]

    def step_of(self, point: Point) -> int:
        call = self.calls_of[point.module][point.call]
        return call.start if point.side == "input" else call.end

    def point_at(self, call: Call, side: Side) -> Point:
        calls = self.calls_of[call.path]
        return Point(call.path, side, call=calls.index(call), calls=len(calls))

    def value_of(self, weight: Tensor) -> Value | None:
        return self._held.get(StorageWeakRef(weight.untyped_storage()))

    def first_use(self, weight: Tensor) -> float:
        value = self.value_of(weight)
        return math.inf if value is None else value.step

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        tensors = [tensor for item in given for tensor in output_tensors(item)]
        self._step += 1
        inputs = [self._view(tensor) for tensor in tensors]
        result = self._compute(func, args, kwargs, tensors)
        op = func.overloadpacket.__name__.rstrip("_")
        constants = tuple(item for item in given if not output_tensors(item))
        for tensor in output_tensors(result):
            storage = StorageWeakRef(tensor.untyped_storage())
            if storage in self._held and not func._schema.is_mutable:
                continue
            if op in ("clone", "_to_copy") and inputs[0].whole and tensor.is_contiguous():
                self._held[storage] = inputs[0].value
            else:
                value = Value(op, self._step, tuple(tensor.shape), inputs, constants, tensor.stride())
                self._held[storage] = value
                self.values.append(value)
        return result

    def _view(self, tensor: Tensor) -> View:
        storage, shape = StorageWeakRef(tensor.untyped_storage()), tuple(tensor.shape)
        if storage not in self._held:
            self._held[storage] = Value("", self._step, shape)
        value = self._held[storage]
        whole = tensor.is_contiguous() and tensor.numel() == math.prod(value.shape)
        return View(value, shape, tensor.stride(), int(tensor.storage_offset()), whole)

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._step += 1
        call = Call(path, module, self._step, [self._view(t) for t in input_tensors(args, kwargs)])
        self.calls.append(call)
        self.calls_of[path].append(call)
        self._open.append(call)

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        self._step += 1
        call = self._open.pop()
        call.end, call.outputs = self._step, [self._view(tensor) for tensor in output_tensors(output)]


def upstream(views: Sequence[View], since: int, until: Container[Value] = ()) -> Iterator[View]:
    """These views and all that they were computed from, back to a step, or to one of some values."""
    pending, opened = list(views), set()
    while pending:
        view = pending.pop()
        yield view
        if view.value.step >= since and view.value not in until and view.value not in opened:
            opened.add(view.value)
            pending += view.value.inputs
