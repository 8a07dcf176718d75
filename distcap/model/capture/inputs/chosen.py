"""Gathers or pools one selection's rows out of a batch's flat tensor, on the tensor's own device."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from distcap.format.row_selection import Reduction
from distcap.format.shard.statistics import Group
from distcap.model.capture.inputs.adapter import HookRows, InputBatch
from distcap.model.capture.inputs.layout import Cells, OnDevices


class RowPicker:
    """Takes the rows at `index`, of which each sample has its count, and pools each sample's in float32."""

    def __init__(self, index: Cells, counts: Sequence[int], pool: Reduction | None) -> None:
        self.index, self._pool, self._samples = OnDevices(index), pool, len(counts)
        if pool == "max":
            self._owners = OnDevices(np.repeat(np.arange(len(counts)), counts))
        else:
            self._starts = OnDevices(np.cumsum([0, *counts[:-1]]))

    def __call__(self, source: Tensor) -> HookRows:
        """A pool over no row is 0."""
        index = self.index.on(source.device)
        if self._pool is None:
            return HookRows(source, index)
        if self._pool == "mean":
            starts = self._starts.on(source.device)
            return HookRows(functional.embedding_bag(index, source.float(), starts, mode="mean"))
        # embedding_bag's maximum would pass over a NaN.
        rows = source.index_select(0, index).float()
        owners = self._owners.on(source.device)[:, None].expand_as(rows)
        pooled = rows.new_zeros(self._samples, rows.shape[1])
        return HookRows(pooled.scatter_reduce_(0, owners, rows, "amax", include_self=False))


class ChosenRows:
    """Worked out on the host, before the pass."""

    def __init__(
        self,
        cells: Sequence[Cells],
        positions: Sequence[NDArray[Any]],
        special: Sequence[NDArray[np.bool_]],
        pool: Reduction | None,
        size: int,
    ) -> None:
        """For each sample: its positions' cells among the `size`, those chosen, and which are special."""
        self.positions, self.pool = positions, pool
        self.before_pooling = [len(chosen) for chosen in positions]
        self.counts = [1] * len(positions) if pool else self.before_pooling
        self._pick = RowPicker(self.of(cells), self.before_pooling, pool)
        self.cells = self._pick.index
        self._takes_all = np.array_equal(self.cells.host, np.arange(size))
        self.groups: dict[Group, OnDevices | None] = {"content": None}
        if not pool and (is_special := self.of(special)).any():
            masks: dict[Group, NDArray[Any]] = {"content": ~is_special, "special": is_special}
            self.groups = {
                group: OnDevices(np.flatnonzero(mask)) for group, mask in masks.items() if mask.any()
            }

    def of(self, by_position: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """From a value for each position of each sample to those of the chosen ones, end to end."""
        return np.concatenate([values[at] for values, at in zip(by_position, self.positions, strict=True)])

    def gathered(self, flat: Tensor) -> Tensor:
        """Of `[size, width]`, before any pooling."""
        return flat if self._takes_all else flat.index_select(0, self.cells.on(flat.device))

    def rows(self, flat: Tensor) -> HookRows:
        return HookRows(flat) if self._takes_all and not self.pool else self._pick(flat)


class PositionedBatch(InputBatch):
    """Of tokens, images or sound, whose samples have positions to choose among."""

    _chosen: ChosenRows

    @abstractmethod
    def _flat(self, name: str, tensor: Tensor, width: int) -> Tensor:
        """`[cells, width]`. A tensor of another shape than planned is refused."""

    def before_pooling(self, name: str, tensor: Tensor, width: int) -> tuple[Tensor, list[int]]:
        return self._chosen.gathered(self._flat(name, tensor, width)), self._chosen.before_pooling

    def rows(self, name: str, tensor: Tensor, width: int) -> HookRows:
        return self._chosen.rows(self._flat(name, tensor, width))

    def counts(self, rows: int) -> list[int]:
        return self._chosen.counts
