"""A batch's input, and which of its positions become rows. Worked out on the host, ahead of the pass."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Group


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pageable memory the copy would wait for the GPU to finish the batch before."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class OnDevices:
    """A host array, uploaded once to each device that asks for it: hooks may sit on several."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.host = array
        self._copies: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.host)

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = upload(torch.from_numpy(self.host), device)
        return self._copies[device]


Groups = dict[Group, OnDevices | None]
"""The rows of each group that has any. None stands for all of them."""


def stacked_arrays(samples: Sequence[Sample], dtype: torch.dtype | None) -> Tensor:
    """`dtype` is for arrays of floats; None leaves those as stored too."""
    first = samples[0].input
    batch = torch.from_numpy(np.stack([s.input for s in samples], dtype=first.dtype.newbyteorder("=")))
    return batch.to(dtype) if dtype is not None and batch.is_floating_point() else batch


class ArraySelection:
    """Arrays of one shape. Each hook has its own number of positions."""

    padding = 0
    mask = None
    index = None

    def __init__(self, samples: Sequence[Sample], *, mean: bool, dtype: torch.dtype | None) -> None:
        self.samples, self.mean = samples, mean
        self.input = stacked_arrays(samples, dtype)
        self.groups: Groups = {"content": None}

    def rows(self, name: str, tensor: Tensor, width: int) -> Tensor:
        if tensor.shape[0] != len(self.samples) or (tensor.shape[-1] if tensor.ndim > 1 else 1) != width:
            raise DistcapError(
                f"capture.hooks: {name!r} has shape {list(tensor.shape)} for {len(self.samples)} from "
                f"{self.samples[0].origin()}, but its rows were {width} wide in the first sample. "
                "If its channels come before its positions, set channels_first."
            )
        if self.mean:
            return tensor.reshape(len(self.samples), -1, width).mean(1, dtype=torch.float32)
        return tensor.reshape(-1, width)

    def counts(self, rows: int) -> list[int]:
        return [rows // len(self.samples)] * len(self.samples)


class TokenSelection:
    """Sequences padded on the right, where padding moves no token's position."""

    def __init__(self, samples: Sequence[Sample], *, mean: bool) -> None:
        self.samples, self.mean = samples, mean
        lengths = np.array([len(sample.input) for sample in samples])
        self._real = np.arange(lengths.max()) < lengths[:, None]
        self._tokens = np.zeros(self._real.shape, np.int64)
        self._tokens[self._real] = np.concatenate([sample.input for sample in samples])
        special = np.zeros_like(self._real)
        special[self._real] = np.concatenate([np.asarray(sample.special) for sample in samples])
        self.input = torch.from_numpy(self._tokens)
        self.padding = int(self._real.size - lengths.sum())

        chosen = [_positions(sample, mean=mean) for sample in samples]
        self._counts = [len(positions) for positions in chosen]
        length = self._real.shape[1]
        self.cells = np.concatenate([row * length + positions for row, positions in enumerate(chosen)])
        """The chosen positions, as indices into the flattened batch."""
        self.index = None if len(self.cells) == self._real.size else OnDevices(self.cells)
        self.groups: Groups = {"content": None}
        is_special = special.ravel()[self.cells]
        if is_special.any():
            rows: dict[Group, NDArray[Any]] = {"content": ~is_special, "special": is_special}
            self.groups = {
                group: OnDevices(np.flatnonzero(mask)) for group, mask in rows.items() if mask.any()
            }

    @property
    def mask(self) -> Tensor | None:
        return torch.from_numpy(self._real.astype(np.int64)) if self.padding else None

    def flat(self, name: str, tensor: Tensor) -> Tensor:
        """`[sequences * length, width]`."""
        batched = tensor.ndim > 2 and tensor.shape[:2] == self._real.shape
        if not batched and tensor.shape[:-1] != (self._real.size,):
            raise DistcapError(
                f"capture.hooks: {name!r} does not have one row a token: its shape is {list(tensor.shape)} "
                f"for tokens of shape {list(self._real.shape)}. Hook another module."
            )
        return tensor.reshape(self._real.size, -1)

    def rows(self, name: str, tensor: Tensor, width: int) -> Tensor:
        flat = self.flat(name, tensor)
        if flat.shape[1] != width:
            raise DistcapError(
                f"capture.hooks: {name!r} is {flat.shape[1]} wide here, not {width} as planned."
            )
        return self.pooled(flat if self.index is None else flat.index_select(0, self.index.on(flat.device)))

    def pooled(self, chosen: Tensor) -> Tensor:
        """From one row for each chosen position to the rows that are stored."""
        if not self.mean:
            return chosen
        return torch.stack([part.mean(0, dtype=torch.float32) for part in chosen.split(self._counts)])

    def counts(self, rows: int) -> list[int]:
        return [1] * len(self.samples) if self.mean else self._counts

    @cached_property
    def targets(self) -> tuple[OnDevices, OnDevices, OnDevices]:
        """For each chosen position: the one that predicts it, its token, and whether it is a first."""
        first = self.cells % self._real.shape[1] == 0
        return OnDevices(self.cells - ~first), OnDevices(self._tokens.ravel()[self.cells]), OnDevices(first)


def _positions(sample: Sample, *, mean: bool) -> NDArray[Any]:
    if sample.positions is not None:
        return sample.positions.astype(np.int64)
    return np.flatnonzero(~np.asarray(sample.special)) if mean else np.arange(len(sample.input))


Selection = ArraySelection | TokenSelection
