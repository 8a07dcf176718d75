"""Holds a CPU's 16-bit convolutions to float32's.

For some shapes oneDNN returns unrelated numbers, and says nothing. The plain model would get the same
ones, so no comparison with it can show that.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distcap.errors import DistcapError
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.tolerance import TOLERANCES

_CONVOLUTIONS: tuple[Callable[..., Any], ...] = (torch.conv1d, torch.conv2d, torch.conv3d)


def checked_convolutions(hooked: HookedModel) -> AbstractContextManager[object]:
    """Inside it, a convolution that is wrong raises. Each shape is checked once."""
    convolves = any(isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d) for each in hooked.model.modules())
    return _Checking(hooked.plan.dtype) if convolves and hooked.plan.dtype != "float32" else nullcontext()


class _Checking(TorchFunctionMode):
    """A mode, since Mamba and its kin convolve with a module's weights without calling it."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = dtype
        self._right: set[str] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        found = func(*args, **kwargs)
        if func not in _CONVOLUTIONS or not found.is_cpu or found.element_size() != 2:
            return found
        call = str([_shape(value) for value in (*args, *kwargs.values())])
        if call not in self._right:
            expected = func(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})
            error = (found - expected).norm() / expected.norm()
            # An overflow is reported with its document, when that is captured.
            if error.isfinite() and error > TOLERANCES[self._dtype].median:
                raise DistcapError(
                    f"on this CPU, torch's {self._dtype} {func.__name__} is {error:.0%} off its float32 "
                    f"result, for the arguments {call}",
                    key="model.dtype",
                    remedy="Set model.dtype=float32, or run on a GPU.",
                )
            self._right.add(call)
        return found


def _shape(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else value


def _wide(value: object) -> object:
    return value.float() if isinstance(value, Tensor) else value
