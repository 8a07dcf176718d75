"""Runs a model as far as its last hook, and no further."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from distcap.errors import DistcapError
from distcap.job.secrets import one_line
from distcap.model.sites.modalities import MEDIA_INPUT, modality_of, tower_of
from distcap.model.sites.points import Point, attach


class _Finished(BaseException):
    """Every hook has fired. No `except Exception` in a model's code may swallow that."""


def takes_mask(model: nn.Module) -> bool:
    """Whether it follows transformers' conventions for token input."""
    return getattr(model, "main_input_name", None) == "input_ids" and modality_of(model) == "tokens"


def call_model(model: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
    """A module that does not follow those conventions gets the first input alone."""
    if MEDIA_INPUT in inputs:
        return tower_of(model)(inputs[MEDIA_INPUT])
    if takes_mask(model) and "input_ids" in inputs:
        return model(**inputs, use_cache=False)
    first = next(iter(inputs.values()))
    # transformers' own Whisper would ask for its decoder's input too. A loader's class has its own forward.
    is_stock = type(model).__module__.startswith("transformers.") and first.is_floating_point()
    return (tower_of(model) if is_stock else model)(first)


def run_to_hooks(
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    points: Mapping[str, Point],
    visit: Callable[[str, Tensor], None],
) -> None:
    """`visit` must copy what it keeps: the model may overwrite the tensor as soon as it goes on."""
    waiting = set(points)

    def fire(name: str, tensor: Tensor) -> None:
        if name not in waiting:
            raise DistcapError(
                f"capture.hooks: {name!r} fires more than once in a pass. Hook another module."
            )
        waiting.remove(name)
        visit(name, tensor)
        if not waiting:
            raise _Finished

    with ExitStack() as hooks, suppress(_Finished):
        for name, point in points.items():
            hooks.enter_context(attach(model, point, partial(fire, name)))
        call_model(model, inputs)
    if waiting:
        raise DistcapError(f"capture.hooks: {min(waiting)!r} did not fire in a pass. Hook another module.")


def model_failure(name: str, given: str, error: BaseException) -> str:
    return f"{name} failed on {given} ({one_line(error)})."
