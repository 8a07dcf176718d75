"""Finds where a tensor's positions lie in an image or a clip, from the convolutions that led to it."""

import math
from typing import NamedTuple

from distcap.format.plan.geometry import Frames, Geometry
from distcap.model.sites.points import Point
from distcap.model.sites.trace import TRACED_SHAPE, Trace, Value, View, upstream

_CHANNELS_FIRST_OPS = ("convolution", "pool", "group_norm", "batch_norm", "upsample")
_CHANNELS_LAST_OPS = ("mm", "addmm", "bmm", "native_layer_norm")


class Sound(NamedTuple):
    rate: int
    window: int | None
    """The samples that the processor pads every clip to."""


class Axes(NamedTuple):
    places: tuple[int, ...]
    """Those that count positions."""
    width: int
    channels_first: bool


def axes_at(point: Point, trace: Trace) -> Axes | str:
    """Or why the tensor has no rows."""
    view = trace.view_at(point)
    shape = view.shape
    if shape[:1] != TRACED_SHAPE[:1] or 0 in shape:
        return "its first axis does not count the samples"
    first = len(shape) > 2 and (point.channels_first or has_channels_first(view, trace))
    places, width = (shape[2:], shape[1]) if first else (shape[1:-1], shape[-1] if shape[1:] else 1)
    if len(places) > 1 and not first and trace.rows:
        if places[0] != trace.rows[1] == places[1]:
            return "its heads come before its positions"
        if places[0] == trace.rows[1]:
            places, width = places[:1], math.prod(shape[2:])
    return Axes(places, width if point.columns is None else len(point.columns), first)


def geometry_at(point: Point, axes: Axes, trace: Trace, sound: Sound | None) -> Geometry | str:
    """Or why it is not known. `sound` is None for images."""
    view, given = trace.view_at(point), trace.calls[0].inputs[0].shape[1:]
    found = Geometry(
        length=math.prod(axes.places),
        input=given if len(given) > 1 else None,
        channels_first=axes.channels_first,
    )
    if found.length == 1:
        return found
    if sound is None:
        return _in_an_image(found, axes.places, view)
    return _in_a_clip(found, given, _sources(view, "convolution"), sound)


def _sources(view: View, op: str) -> list[Value]:
    """The results of this operation that a tensor was computed from, in the order of the pass."""
    values = {used.value for used in upstream([view], 0) if used.value.op == op}
    return sorted(values, key=lambda value: value.step)


def _in_an_image(found: Geometry, places: tuple[int, ...], view: View) -> Geometry:
    if len(places) == 2:
        return found.model_copy(update={"grid": places})
    maps = [value for value in _sources(view, "convolution") if len(value.shape) == 4]
    if len(places) != 1 or not maps:
        return found
    (height, width), [count] = maps[-1].shape[2:], places
    # Tokens that are not patches join them by concatenation, and most models put them in front.
    joins = [v for v in _sources(view, "cat") if len(v.shape) == 3 and _descends(v.inputs, maps[-1])]
    longer = [join for join in joins if join.shape[1] > join.inputs[0].shape[1]]
    if longer:
        in_front = all(_descends(join.inputs[-1:], maps[-1]) for join in longer)
        if not in_front or count != longer[-1].shape[1] or count < height * width:
            return found
        return found.model_copy(update={"grid": (height, width), "special": count - height * width})
    while height * width > count:  # Later stages merge four patches into one.
        height, width = -(-height // 2), -(-width // 2)
    return found.model_copy(update={"grid": (height, width)}) if height * width == count else found


def _descends(views: list[View], source: Value) -> bool:
    return any(view.value is source for view in upstream(views, source.step))


def _in_a_clip(
    found: Geometry, given: tuple[int, ...], convolutions: list[Value], sound: Sound
) -> Geometry | str:
    assert found.length is not None
    stride, offset = 1, 0
    in_time = bool(convolutions) and all(len(value.shape) == 3 for value in convolutions)
    for convolution in convolutions if in_time else ():
        # It makes (n + gain) // step positions of n.
        [step], [padding], [dilation] = [c for c in convolution.constants if isinstance(c, list)][:3]
        gain = 2 * padding - dilation * (convolution.inputs[1].shape[-1] - 1) - 1 + step
        stride, offset = stride * step, offset + gain * stride
    # An even kernel's spare frame is cut off again.
    spare = (given[-1] + offset) // stride - found.length
    if not in_time or not 0 <= spare <= len(convolutions):
        return found if sound.window else "its positions are not frames of the clip"
    offset -= spare * stride
    if sound.window is None:
        if len(given) > 1:
            return "its processor makes features whose length varies, and their times are not known"
        return found.model_copy(
            update={"length": None, "frames": Frames(rate=sound.rate, stride=stride, offset=offset)}
        )
    hop = sound.window // given[-1]  # A spectrogram has a column for each hop that has begun.
    frames = Frames(rate=sound.rate, stride=stride * hop, offset=offset * hop + hop - 1)
    return found.model_copy(update={"frames": frames})


def has_channels_first(view: View, trace: Trace) -> bool:
    if len(view.shape) < 3:
        return False
    is_convolved = any(value.op == "convolution" and value.inputs[0] == view for value in trace.values)
    return is_convolved or _channel_axis(view, {}) == 1


def _channel_axis(view: View, known: dict[Value, int | None]) -> int | None:
    """By the last operation that treats channels apart. Only strides show that a square was transposed."""
    value = view.value
    if value not in known:
        if any(op in value.op for op in _CHANNELS_FIRST_OPS):
            known[value] = 1
        elif value.op in _CHANNELS_LAST_OPS:
            known[value] = len(value.shape) - 1
        else:
            alike = [used for used in value.inputs if len(used.shape) == len(value.shape)]
            alike.sort(key=lambda used: (math.prod(used.shape), used.value.step), reverse=True)
            axes = (_channel_axis(used, known) for used in alike)
            known[value] = next((axis for axis in axes if axis is not None), None)
    if (own := known[value]) is None or own >= len(value.shape):
        return None
    steps = enumerate(zip(view.shape, view.strides, strict=True))
    return next((axis for axis, step in steps if step == (value.shape[own], value.strides[own])), None)
