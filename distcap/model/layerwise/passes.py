"""Runs many passes through a model in step, so that all of them use a block before any goes on to the next.

Each pass is the ordinary one, through the model's own `forward`, in a coroutine that pauses before each
block. So whatever the blocks are given or hand on, from masks to shared keys, stays in that pass's own
variables. Greenlets can pause inside others' code, and unlike threads they share one pool of CPU threads and
one cuBLAS workspace.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import torch
from greenlet import getcurrent, greenlet

from distcap.model.sites.points import current_pass

T = TypeVar("T")

Attributes = Sequence[tuple[object, str]]


def pause(block: int) -> None:
    """Until the other passes have come this far, if there are any."""
    if current_pass.get() is not None:
        scheduler = getcurrent().parent
        assert scheduler is not None
        scheduler.switch(block)


class _Pass(Generic[T]):
    result: T

    def __init__(self, run: Callable[[], T], own: Attributes) -> None:
        self._run, self._own = run, own
        self._values: list[Any] = [getattr(*attribute) for attribute in own]
        self._greenlet = greenlet(self._whole)
        self._greenlet.gr_context = copy_context()
        self.block: int | None = None
        """The one that it waits for."""

    def _whole(self) -> None:
        current_pass.set(object())
        self.result = self._run()

    def advance(self) -> None:
        self.block = self._switch(self._greenlet.switch)

    def abandon(self) -> None:
        if self._greenlet:  # It is paused, with its hooks on the model.
            self._switch(self._greenlet.throw)

    def _switch(self, how: Callable[[], Any]) -> Any:
        self._swap()
        try:
            # The mode belongs to the thread, and a pass that ends puts back the one that it found.
            with torch.inference_mode():
                return how()
        finally:
            self._swap()

    def _swap(self) -> None:
        values, self._values = self._values, [getattr(*attribute) for attribute in self._own]
        for (holder, name), value in zip(self._own, values, strict=True):
            setattr(holder, name, value)


def in_step(runs: Sequence[Callable[[], T]], own: Attributes, before: Callable[[int, int], None]) -> list[T]:
    """Their results. `before(run, block)` is called as each is about to enter a block.

    `own` are the attributes that a pass sets for as long as it lasts. Each pass sees its own values.
    """
    passes = [_Pass(run, own) for run in runs]
    with ExitStack() as on_error:
        for each in passes:
            on_error.callback(each.abandon)
            each.advance()
        while any(each.block is not None for each in passes):
            for number, each in enumerate(passes):
                if each.block is not None:
                    before(number, each.block)
                    each.advance()
    return [each.result for each in passes]
