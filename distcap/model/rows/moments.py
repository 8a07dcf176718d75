"""Per-channel statistics of a batch's rows: summed on the device, and finished in float64 on the host."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.model.rows.selection import OnDevices
from distcap.store.statistics import Moments

# A CPU makes its passes over a piece that stays in the cache; a GPU wants few, large kernels.
_PIECE_ELEMENTS = {"cpu": 2**18}
_ACCELERATOR_PIECE_ELEMENTS = 2**25
_MOST_ROWS = 8192  # Sums in float32 drift over more.


def partial_sums(rows: Tensor, chosen: OnDevices | None) -> Iterator[tuple[int, Tensor]]:
    """For each piece of the chosen rows: how many they are, and what `finished` takes."""
    elements = _PIECE_ELEMENTS.get(rows.device.type, _ACCELERATOR_PIECE_ELEMENTS)
    step = min(max(64, elements // rows.shape[1]), _MOST_ROWS)
    ones = torch.ones(min(step, len(rows)), dtype=torch.float32, device=rows.device)
    scratch = ones.new_empty(len(ones), rows.shape[1])
    pieces: Iterable[Tensor] = rows.split(step)
    if chosen is not None:
        pieces = (rows.index_select(0, index) for index in chosen.on(rows.device).split(step))
    for piece in pieces:
        count = len(piece)
        yield count, _sums(piece.float(), ones[:count], scratch[:count])


def _sums(piece: Tensor, ones: Tensor, scratch: Tensor) -> Tensor:
    """A product with `ones` adds up the rows, in half the time that `sum` takes."""
    low, high = piece.amin(0), piece.amax(0)
    norms = torch.linalg.vector_norm(piece, dim=1).sum(0, keepdim=True)
    positive = ones @ torch.gt(piece, 0, out=scratch)
    # About a centre near the mean, float32 sums lose nothing to a mean far larger than the spread.
    centre = piece[:: max(1, len(piece) // 32)].mean(0)
    gaps = ones @ torch.sub(piece, centre, out=scratch)
    return torch.cat([centre, gaps, ones @ scratch.mul_(scratch), low, high, positive, norms])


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
