"""How a batch's sequences lie in the model's input: in padded rows, or end to end in one row.

A cell is a place in that input, counted as if it were flat.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Sample
from distcap.hashing import hashes
from distcap.model.capture.batching import shared_length

Cells = NDArray[np.int64]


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


def prefix_key(sample: Sample, edited: Sequence[RowSelection] = ()) -> NDArray[np.int64]:
    """Sequences share rows as far as these agree: a splice and the edits must treat the tokens alike."""
    key: NDArray[np.int64] = 2 * sample.input.astype(np.int64) + np.asarray(sample.special)
    for number, selection in enumerate(edited):
        key[selection.choose(sample)] ^= hashes(1, "edit", number).view(np.int64)
    return key


class PaddedLayout:
    """`[sequences, length]`, padded on the right, where padding moves no token's position."""

    def __init__(self, samples: Sequence[Sample], length: int = 0, *, masked: bool = True) -> None:
        self._masked = masked
        lengths = np.array([len(sample.input) for sample in samples])
        length = max(length, lengths.max())
        self._real = np.arange(length) < lengths[:, None]
        self.tokens = np.zeros(self._real.shape, np.int64)
        self.tokens[self._real] = np.concatenate([sample.input for sample in samples])
        self.cells: list[Cells] = [row * length + np.arange(n) for row, n in enumerate(lengths)]
        """For each sequence, the cell of each of its positions."""
        self.padding = int(self._real.size - lengths.sum())
        self.paths: list[tuple[Cells, int]] = [(np.arange(length), length)]
        """For attention: each sequence of one row, with how many of its last cells are its own."""

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        arrays = {"input_ids": self.tokens}
        if self._masked and self.padding:
            arrays["attention_mask"] = self._real.astype(np.int64)
        return {name: upload(torch.from_numpy(array), device) for name, array in arrays.items()}

    @cached_property
    def positions(self) -> Cells:
        """Of each cell of one row."""
        return np.arange(len(self.tokens[0]))


class UnpaddedLayout:
    """`[1, tokens]`. A sequence that starts like the one before it can use the same cells.

    The cells then form a tree in depth-first order, and each attends to its ancestors.
    """

    padding = 0

    def __init__(
        self, samples: Sequence[Sample], *, share_prefixes: bool, key: Callable[[Sample], Cells] = prefix_key
    ) -> None:
        self.cells: list[Cells] = []
        self.paths: list[tuple[Cells, int]] = []
        keys = [key(sample) for sample in samples] if share_prefixes else []
        tokens, positions = [], []
        cells: Cells = np.arange(0)
        end = 0
        for number, sample in enumerate(samples):
            shared = shared_length(keys[number - 1], keys[number]) if share_prefixes and number else 0
            own = len(sample.input) - shared
            cells = np.concatenate([cells[:shared], np.arange(end, end + own)])
            end += own
            self.cells.append(cells)
            if own:
                self.paths.append((cells, own))
                tokens.append(sample.input[shared:])
                positions.append(np.arange(shared, shared + own))
        self.tokens = np.concatenate(tokens, dtype=np.int64)[None]
        self.positions: Cells = np.concatenate(positions)

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        ids, positions = upload(torch.from_numpy(np.stack([self.tokens, self.positions[None]])), device)
        # Given no mask, transformers would search the positions for restarts, and so wait for the GPU.
        return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}


Layout = PaddedLayout | UnpaddedLayout
