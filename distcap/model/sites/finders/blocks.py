"""Finds a model's blocks: the modules that hand the residual stream from each to the next."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from distcap.model.sites.finders.block_flow import PRODUCTS, is_norm
from distcap.model.sites.forward import takes_mask
from distcap.model.sites.modalities import modality_of
from distcap.model.sites.points import Point
from distcap.model.sites.trace import TRACED_SHAPE, Call, Trace, Value, upstream


class BlockCall(NamedTuple):
    call: Call
    entry: Point
    exit: Point
    """Where what follows takes over. That is past the block if the model changes the stream in between."""


def _lists(trace: Trace, model: nn.Module) -> Iterator[tuple[list[nn.Module], list[Call]]]:
    """Each list of modules of which any ran, with their calls."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            members = list(module.children())
            if calls := [call for call in trace.calls if call.module in members]:
                yield members, calls


def rows_in_blocks(trace: Trace, model: nn.Module) -> tuple[int, ...] | None:
    """Samples and positions, where the input does not tell. None unless one stack of blocks keeps them."""
    for members, calls in _lists(trace, model):
        shape = calls[0].inputs[0].shape if calls[0].inputs else ()
        if len(shape) != 3 or shape[0] != TRACED_SHAPE[0]:
            continue
        attends = any(_is_attention(value.op) and calls[0].spans(value.step) for value in trace.values)
        # A model in stages has more such blocks, with fewer positions: its first stage is not the model.
        alike = (call for call in trace.calls if type(call.module) is type(members[0]))
        if attends and all(_keeps_the_shape(call, shape[:2]) for call in alike):
            return shape[:2]
    return None


def _is_attention(op: str) -> bool:
    return op == "bmm" or "scaled_dot_product" in op


def find_blocks(trace: Trace, model: nn.Module) -> list[BlockCall]:
    """From the first list of such modules, in the order of their calls. One may run often, or never."""
    products = {value for value in trace.values if value.op in PRODUCTS}
    is_of_transformers = takes_mask(model) or modality_of(model) != "tokens"
    for members, calls in _lists(trace, model):
        if not all(_keeps_the_shape(call, trace.rows) for call in calls):
            continue
        # Some models list their attentions, MLPs and norms apart, and add them up themselves.
        if is_of_transformers and not all(_has_skip_connection(call, products) for call in calls):
            continue
        if len({call.path for call in calls}) == len(calls):
            exits = [_exit(trace, *pair) for pair in pairwise(calls)] + [_last_exit(trace, calls[-1])]
        else:
            # Stacks that run in a loop may take turns, and more than a block's doing lies between rounds.
            kinds = set(map(type, members))
            calls = [c for c in trace.calls if type(c.module) in kinds and _keeps_the_shape(c, trace.rows)]
            exits = [trace.point_at(call, "output") for call in calls]
        axis = _first_axis_to(calls[0].inputs[0].shape, trace.rows) or 0
        return [
            BlockCall(call, *(replace(p, first_axis_to=axis) for p in (trace.point_at(call, "input"), end)))
            for call, end in zip(calls, exits, strict=True)
        ]
    return []


def _first_axis_to(shape: tuple[int, ...], rows: tuple[int, ...]) -> int | None:
    """None unless there is a row, or one in each of several streams, for each token."""
    if len(shape) in (3, 4) and shape[:2] == rows:
        return 0
    if len(shape) == 4 and shape[1:3] == rows:
        return 2
    return 1 if len(shape) == 3 and shape[1::-1] == rows else None


def _keeps_the_shape(call: Call, rows: tuple[int, ...]) -> bool:
    if not (call.inputs and call.outputs and any(True for _ in call.module.children())):
        return False
    shape = call.inputs[0].shape
    return _first_axis_to(shape, rows) is not None and call.outputs[0].shape == shape


def _has_skip_connection(call: Call, products: set[Value]) -> bool:
    reached = upstream(call.outputs[:1], call.start, until=products)
    return any(view.value is call.inputs[0].value for view in reached)


def _exit(trace: Trace, block: Call, following: Call) -> Point:
    if following.inputs[0].value is block.outputs[0].value:
        return trace.point_at(block, "output")
    return trace.point_at(following, "input")


def _last_exit(trace: Trace, block: Call) -> Point:
    """A model that rescales the stream after some blocks may do so after the last."""
    for call in trace.calls:
        if call.start > block.end and is_norm(call.module) and call.inputs:
            given = call.inputs[0].value
            operands = [view.value for view in given.inputs]
            if given.op in ("mul", "div") and operands == [block.outputs[0].value]:
                return trace.point_at(call, "input")
    return trace.point_at(block, "output")
