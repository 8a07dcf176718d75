"""A batch's input, and which of its positions become rows. Worked out on the host, ahead of the pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Group
from distcap.model.capture.inputs.layout import Layout, OnDevices, upload

Groups = dict[Group, OnDevices | None]
"""The rows of each group that has any. None stands for all of them."""


class HookRows(NamedTuple):
    """One hook's rows for a batch. They are gathered late, so that they are copied only once."""

    source: Tensor
    """`[n, width]`, or `[n, k]` beside `ids`. It may be the model's own memory, which it can overwrite."""
    chosen: Tensor | None = None
    """Which of those are the rows. None for all."""
    ids: Tensor | None = None
    """For `logits`."""

    @property
    def length(self) -> int:
        return len(self.source if self.chosen is None else self.chosen)

    @property
    def values(self) -> Tensor:
        return self.source if self.chosen is None else self.source.index_select(0, self.chosen)

    def copy_to(self, out: Tensor) -> None:
        if self.chosen is not None and out.dtype == self.source.dtype:
            torch.index_select(self.source, 0, self.chosen, out=out)
        else:
            out.copy_(self.values)


def stacked_arrays(samples: Sequence[Sample], dtype: torch.dtype | None) -> Tensor:
    """`dtype` is for arrays of floats; None leaves those as stored too."""
    first = samples[0].input
    batch = torch.from_numpy(np.stack([s.input for s in samples], dtype=first.dtype.newbyteorder("=")))
    return batch.to(dtype) if dtype is not None and batch.is_floating_point() else batch


class ArraySelection:
    """Arrays of one shape. Each hook has its own number of positions."""

    padding = 0
    layout = None

    def __init__(self, samples: Sequence[Sample], *, mean: bool, dtype: torch.dtype | None) -> None:
        self.samples, self.mean, self._dtype = samples, mean, dtype
        self.groups: Groups = {"content": None}

    def inputs(self, device: torch.device, *, masked: bool = True) -> dict[str, Tensor]:
        return {"input": upload(stacked_arrays(self.samples, self._dtype), device)}

    def rows(self, name: str, tensor: Tensor, width: int) -> HookRows:
        if tensor.shape[0] != len(self.samples) or (tensor.shape[-1] if tensor.ndim > 1 else 1) != width:
            raise DistcapError(
                f"capture.hooks: {name!r} has shape {list(tensor.shape)} for {len(self.samples)} from "
                f"{self.samples[0].origin()}, but its rows were {width} wide in the first sample. "
                "If its channels come before its positions, set channels_first."
            )
        if self.mean:
            return HookRows(tensor.reshape(len(self.samples), -1, width).mean(1, dtype=torch.float32))
        return HookRows(tensor.reshape(-1, width))

    def counts(self, rows: int) -> list[int]:
        return [rows // len(self.samples)] * len(self.samples)


class TokenSelection:
    def __init__(self, samples: Sequence[Sample], layout: Layout, *, mean: bool) -> None:
        self.samples, self.layout, self.mean = samples, layout, mean
        self.padding, self.inputs = layout.padding, layout.inputs
        self._positions = [_positions(sample, mean=mean) for sample in samples]
        self._counts = [len(positions) for positions in self._positions]
        self._cells = OnDevices(self._chosen(layout.cells))
        self._offsets = OnDevices(np.cumsum([0, *self._counts[:-1]]))
        self._takes_all = np.array_equal(self._cells.host, np.arange(layout.tokens.size))
        self.groups: Groups = {"content": None}
        is_special = self._chosen([np.asarray(sample.special) for sample in samples])
        if is_special.any():
            rows: dict[Group, NDArray[Any]] = {"content": ~is_special, "special": is_special}
            self.groups = {
                group: OnDevices(np.flatnonzero(mask)) for group, mask in rows.items() if mask.any()
            }

    def _chosen(self, by_position: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([values[at] for values, at in zip(by_position, self._positions, strict=True)])

    def flat(self, name: str, tensor: Tensor) -> Tensor:
        """`[cells, width]`."""
        tokens = self.layout.tokens
        batched = tensor.ndim > 2 and tensor.shape[:2] == tokens.shape
        if not batched and tensor.shape[:-1] != (tokens.size,):
            raise DistcapError(
                f"capture.hooks: {name!r} does not have one row a token: its shape is {list(tensor.shape)} "
                f"for tokens of shape {list(tokens.shape)}. Hook another module."
            )
        return tensor.reshape(tokens.size, -1)

    def rows(self, name: str, tensor: Tensor, width: int) -> HookRows:
        flat = self.flat(name, tensor)
        if flat.shape[1] != width:
            raise DistcapError(
                f"capture.hooks: {name!r} is {flat.shape[1]} wide here, not {width} as planned."
            )
        return HookRows(flat) if self._takes_all and not self.mean else self._rows(flat, self._cells)

    def _rows(self, source: Tensor, index: OnDevices) -> HookRows:
        chosen = index.on(source.device)
        if not self.mean:
            return HookRows(source, chosen)
        offsets = self._offsets.on(source.device)
        return HookRows(functional.embedding_bag(chosen, source.float(), offsets, mode="mean"))

    def counts(self, rows: int) -> list[int]:
        return [1] * len(self.samples) if self.mean else self._counts

    @cached_property
    def _unique(self) -> tuple[OnDevices, NDArray[Any], OnDevices]:
        cells, firsts, inverse = np.unique(self._cells.host, return_index=True, return_inverse=True)
        return OnDevices(cells), firsts, OnDevices(inverse)

    @property
    def distinct(self) -> OnDevices:
        """The chosen cells, each once: several sequences may ask for those of a shared prefix."""
        return self._unique[0]

    def from_distinct(self, values: Tensor) -> HookRows:
        """From one row for each distinct cell to the rows that are stored."""
        return self._rows(values, self._unique[2])

    @cached_property
    def targets(self) -> tuple[OnDevices, OnDevices, OnDevices]:
        """For each distinct cell: the one that predicts it, its token, and whether it is a first."""
        cells, firsts, _ = self._unique
        before = self._chosen([np.concatenate([path[:1], path[:-1]]) for path in self.layout.cells])[firsts]
        tokens = self.layout.tokens.ravel()[cells.host]
        return OnDevices(before), OnDevices(tokens), OnDevices(before == cells.host)


def _positions(sample: Sample, *, mean: bool) -> NDArray[Any]:
    if sample.positions is not None:
        return sample.positions.astype(np.int64)
    return np.flatnonzero(~np.asarray(sample.special)) if mean else np.arange(len(sample.input))


Selection = ArraySelection | TokenSelection
