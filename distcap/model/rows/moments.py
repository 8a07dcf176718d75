"""Per-channel statistics of a batch's rows: summed on the device, and finished in float64 on the host."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.format.shard.statistics import Moments
from distcap.model.rows.selection import OnDevices

# A CPU makes its passes over a piece that stays in the cache; a GPU wants few, large kernels.
_PIECE_ELEMENTS = {"cpu": 2**18}
_ACCELERATOR_PIECE_ELEMENTS = 2**25
_MOST_ROWS = 8192  # Sums in float32 drift over more.


def partial_sums(rows: Tensor, chosen: OnDevices | None) -> Iterator[tuple[int, Tensor]]:
    """For each part of the chosen rows: how many they are, and what `finished` takes."""
    elements = _PIECE_ELEMENTS.get(rows.device.type, _ACCELERATOR_PIECE_ELEMENTS)
    step = max(64, elements // rows.shape[1])
    if chosen is None:
        for part in rows.split(_MOST_ROWS):
            yield len(part), _sums(part.split(step))
    else:
        for index in chosen.on(rows.device).split(_MOST_ROWS):
            yield len(index), _sums(rows.index_select(0, some) for some in index.split(step))


def _sums(pieces: Iterable[Tensor]) -> Tensor:
    """A product with `ones` adds up the rows, in half the time that `sum` takes."""
    wide = (piece.float() for piece in pieces)
    first = next(wide)
    all_ones, all_scratch = first.new_ones(len(first)), torch.empty_like(first)
    # About a centre near the mean, float32 sums lose nothing to a mean far larger than the spread.
    centre = first[:: max(1, len(first) // 32)].mean(0)
    lows, highs, norms, sums = [], [], [], []
    for piece in itertools.chain([first], wide):
        ones, scratch = all_ones[: len(piece)], all_scratch[: len(piece)]
        lows.append(piece.amin(0))
        highs.append(piece.amax(0))
        norms.append(torch.linalg.vector_norm(piece, dim=1))
        sums.append(ones @ torch.gt(piece, 0, out=scratch))
        sums.append(ones @ torch.sub(piece, centre, out=scratch))
        sums.append(ones @ scratch.mul_(scratch))
    # Summed apart and then together: one running sum over all the rows would drift.
    positive, gaps, squares = torch.stack(sums).view(len(lows), 3, -1).sum(0)
    low, high = torch.stack(lows).amin(0), torch.stack(highs).amax(0)
    return torch.cat([centre, gaps, squares, low, high, positive, torch.cat(norms).sum(0, keepdim=True)])


def finished(count: int, sums: NDArray[Any]) -> Moments:
    centre, gaps, squares, low, high, positive = sums[:-1].reshape(6, -1)
    shift = gaps.astype(np.float64) / count
    return Moments(
        count=count,
        mean=centre + shift,
        squares=np.maximum(squares - shift * gaps, 0),
        min=low.copy(),
        max=high.copy(),
        positive=positive.astype(np.int64),
        norm_sum=float(sums[-1]),
    )
