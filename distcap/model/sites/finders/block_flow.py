"""One block's part of a trace, and the questions that the site finders ask of it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import nn
from transformers.pytorch_utils import Conv1D

from distcap.model.sites.points import Point, Side
from distcap.model.sites.trace import Call, Trace, Value, View, upstream

PROJECTIONS = (nn.Linear, Conv1D)
PRODUCTS = ("mm", "addmm")
CHOICES = ("topk", "sort")
MIXING_OPS = ("convolution", "bmm", "baddbmm", "cumsum", "constant_pad_nd")
"""A token mixer without softmax attention has one of these: a short convolution, a scan or a shift."""

Found = Point | str
"""Where a site is, or the reason why it is not there."""


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


class BlockFlow:
    def __init__(self, trace: Trace, block: Call) -> None:
        self.trace, self.block = trace, block
        self.values = [value for value in trace.values if block.spans(value.step)]
        inside = [call for call in trace.calls if block.start < call.start < block.end]
        runs = Counter(call.path for call in inside)
        # A module that runs twice cannot be hooked, and dropout only hands on what another module made.
        self.calls = [
            call
            for call in inside
            if call.inputs and call.outputs and runs[call.path] == 1
            if not isinstance(call.module, nn.Dropout | nn.Identity)
        ]
        self.projections = {
            call.outputs[0].value: call for call in self.calls if isinstance(call.module, PROJECTIONS)
        }

    def sources(self, view: View) -> dict[Call, list[View]]:
        """The nearest projections that a tensor was computed from, each with the views that were used."""
        found: dict[Call, list[View]] = {}
        for used in upstream([view], self.block.start, until=self.projections):
            if used.value in self.projections:
                found.setdefault(self.projections[used.value], []).append(used)
        return found

    def ancestors(self, views: Sequence[View]) -> set[Value]:
        return {view.value for view in upstream(views, self.block.start)}

    def first_projection_of(self, value: Value | None) -> Call | None:
        return next((c for c in self.projections.values() if value in self.ancestors(c.inputs[:1])), None)

    def in_this_call(self, found: Found) -> Found:
        """Other blocks may share the point's module, and a model may put the tokens' axis first."""
        if isinstance(found, str):
            return found
        calls = self.trace.calls_of[found.module]
        point = replace(found, call=sum(call.start < self.block.start for call in calls), calls=len(calls))
        shape = self.trace.view_at(point).shape
        if shape[1::-1] == self.trace.rows:
            return replace(point, first_axis_to=1)
        by_token = shape[:2] == self.trace.rows or shape[:-1] == (math.prod(self.trace.rows),)
        return point if by_token else "its module does not give one row a token"

    def point_of(self, value: Value, side: Side) -> Point | None:
        """The outermost module that has this value on that side."""
        for call in self.calls:
            for index, view in enumerate(call.inputs[:1] if side == "input" else call.outputs):
                by_token = math.prod(view.shape[:-1]) == math.prod(self.trace.rows)
                if view.value is value and by_token and (view.whole or view.shape == value.shape):
                    return Point(call.path, side, index)
        return None


def columns_of(projection: Call, columns: Iterable[int]) -> Point:
    """Some columns of a projection's output."""
    point, chosen = Point(projection.path, "output"), tuple(sorted(columns))
    return point if len(chosen) == projection.outputs[0].shape[-1] else replace(point, columns=chosen)


def columns_in(views: Sequence[View]) -> set[int]:
    if any(view.whole for view in views):
        return set(range(views[0].value.shape[-1]))
    return {column for view in views for column in view.columns()}
