"""An engine changes settings of the whole process until it closes. A stream's caller must not meet them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo import config as dynamo
from torch.fx.experimental import _config as shapes

from distcap.job.keys.run import RunKeys
from distcap.live.borrowing import apart_from_the_caller
from distcap.model.kernels import heap
from distcap.model.kernels.patching import LibraryPatches, holding


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(holder: object, name: str) -> _Setting:
    return _Setting(partial(getattr, holder, name, None), partial(setattr, holder, name))


def _variable(name: str) -> _Setting:
    return _Setting(
        partial(os.environ.get, name),
        lambda value: os.environ.pop(name) if value is None else os.environ.update({name: value}),
    )


_SETTINGS = (
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    _Setting(heap.keeps_large_blocks, heap.set_large_blocks),
    _attribute(dynamo, "cache_size_limit"),
    _attribute(shapes, "use_duck_shape"),
    _variable("TORCHINDUCTOR_CACHE_DIR"),
)


def _exchange(values: Sequence[Any] | None) -> list[Any]:
    before = [setting.get() for setting in _SETTINGS]
    for setting, old, new in zip(_SETTINGS, before, values or before, strict=True):
        if new != old:
            setting.set(new)
    return before


def rounds_float32_products() -> bool:
    """The one setting of the caller's that reaches the model: torch cannot always put it back."""
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # It refuses to answer once a backend's own fp32_precision is lowered.
        return True


class EngineSettings:
    """They start as the caller's, and go on as the engine left them."""

    def __init__(self, run: RunKeys) -> None:
        has_gpu = run.device not in ("cpu", "mps") and torch.cuda.is_available()
        self._gpu = torch.cuda.current_device() if has_gpu else -1  # torch leaves a negative one alone.
        self._values: list[Any] | None = None
        self._patches: LibraryPatches = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        # Unlike set_device, this returns to the caller's GPU without opening a context there.
        with apart_from_the_caller(), torch.cuda.device(self._gpu), holding(self._patches):
            callers = _exchange(self._values)
            try:
                yield
            finally:
                self._values = _exchange(callers)
                if self._gpu >= 0:
                    self._gpu = torch.cuda.current_device()
