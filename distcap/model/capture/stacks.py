"""Encodes hooks of one width and store together, so that many hooks cost few operations and copies."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.format.plan.hooks import HookRecord
from distcap.format.shard.statistics import Group
from distcap.model.capture.encoding import encode, float_dtype
from distcap.model.capture.inputs.adapter import HookRows, InputBatch
from distcap.model.capture.moments import partial_sums
from distcap.model.capture.transfer import Transfer


class Sent(NamedTuple):
    """One hook's host arrays, which may still be filling."""

    members: list[NDArray[Any]]
    sums: list[tuple[Group, int, NDArray[Any]]]
    extremes: NDArray[Any] | None = None
    """Stands in for the sums in the check for values that are not finite."""
    active: NDArray[Any] | None = None
    """For an SAE's latents: how many each row has."""


class _Stack(NamedTuple):
    rows: Tensor
    """`[hooks, rows, width]`."""
    slots: tuple[Tensor, ...]
    names: list[str]
    batch: InputBatch
    """As these hooks see it."""


def unsent_elements(hooks: Mapping[str, HookRecord], rows: int, most_elements: int) -> int:
    """The most that a batch's stacks hold on the device while they wait for later hooks."""
    groups = Counter((hook.width, hook.store) for hook in hooks.values() if not hook.sae)
    slots = {group: min(count, most_elements // max(1, rows * group[0])) for group, count in groups.items()}
    return sum(count * rows * width for (width, _), count in slots.items() if count > 1)


class StackEncoder:
    """For one batch, on the forward thread: all the arithmetic, and no waiting."""

    def __init__(
        self, hooks: Mapping[str, HookRecord], batch: InputBatch, transfer: Transfer, most_elements: int
    ) -> None:
        self._hooks, self._batch, self._transfer = hooks, batch, transfer
        self._most_elements = most_elements
        self._to_come = Counter(
            (hook.width, hook.store, batch.for_hook(name)) for name, hook in hooks.items()
        )
        self._open: dict[tuple[object, ...], _Stack] = {}
        self._sent: dict[str, Sent] = {}

    def add(self, name: str, rows: HookRows) -> None:
        hook, batch = self._hooks[name], self._batch.for_hook(name)
        left = self._to_come[hook.width, hook.store, batch]
        self._to_come[hook.width, hook.store, batch] -= 1
        if rows.ids is not None:
            values, ids = self._transfer.send(rows.values), self._transfer.send(rows.ids.int())
            active = None if rows.active is None else self._transfer.send(rows.active)
            self._sent[name] = Sent([values, ids], [], values, active)
            return
        dtype, shape = float_dtype(hook.store) or rows.source.dtype, (rows.length, hook.width)
        key = (hook.store, dtype, shape, rows.source.device, batch)
        if key not in self._open:
            size = max(1, min(left, self._most_elements // max(1, shape[0] * shape[1])))
            empty = rows.source.new_empty((size, *shape), dtype=dtype)
            self._open[key] = _Stack(empty, empty.unbind(), [], batch)
        stack = self._open[key]
        rows.copy_to(stack.slots[len(stack.names)])
        stack.names.append(name)
        if len(stack.names) == len(stack.slots):
            self._send(self._open.pop(key))

    @torch.inference_mode()
    def finish(self) -> dict[str, Sent]:
        """In the order of the hooks."""
        while self._open:  # Its later hooks were on another device, or had other rows.
            self._send(self._open.popitem()[1])
        return {name: self._sent[name] for name in self._hooks}

    def _send(self, stack: _Stack) -> None:
        count, rows = len(stack.names), stack.rows.shape[1]
        encoded = encode(stack.rows[:count].flatten(end_dim=1), self._hooks[stack.names[0]].store)
        members = [self._transfer.send(member).reshape(count, rows, -1) for member in encoded.members]
        stored = encoded.stored.unflatten(0, (count, rows))
        parts = [
            (group, length, sums)
            for group, chosen in stack.batch.groups.items()
            for length, sums in partial_sums(stored, chosen)
        ]
        small = [sums for *_, sums in parts]
        small += [] if encoded.extremes is None else [encoded.extremes.view(count, -1)]
        ends = np.cumsum([tensor.shape[1] for tensor in small[: len(parts)]])
        *sums, extremes = np.split(self._transfer.send(torch.cat(small, 1)), ends, axis=1)
        for slot, name in enumerate(stack.names):
            self._sent[name] = Sent(
                [member[slot] for member in members],
                [(group, length, array[slot]) for (group, length, _), array in zip(parts, sums, strict=True)],
                None if encoded.extremes is None else extremes[slot].reshape(rows, 2),
            )
