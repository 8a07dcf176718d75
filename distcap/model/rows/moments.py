"""Per-channel statistics of a batch's rows: summed on the device, and finished in float64 on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.model.rows.selection import OnDevices
from distcap.store.statistics import Moments

# A CPU makes its passes over a piece that stays in the cache; a GPU wants few, large kernels.
_PIECE_ELEMENTS = {"cpu": 2**19}
# Also the most rows whose count of positives float32 holds exactly.
_ACCELERATOR_PIECE_ELEMENTS = 2**24


def partial_sums(rows: Tensor, chosen: OnDevices | None) -> Iterator[tuple[int, Tensor]]:
    """For each piece of the chosen rows: how many they are, and what `finished` takes."""
    elements = _PIECE_ELEMENTS.get(rows.device.type, _ACCELERATOR_PIECE_ELEMENTS)
    step = max(64, elements // rows.shape[1])
    if chosen is None:
        pieces = (piece.to(torch.float32, copy=True) for piece in rows.split(step))
    else:
        pieces = (rows.index_select(0, index).float() for index in chosen.on(rows.device).split(step))
    for piece in pieces:
        yield len(piece), _sums(piece)


def _sums(piece: Tensor) -> Tensor:
    """Overwrites the piece."""
    low, high = piece.amin(0), piece.amax(0)
    norms = torch.linalg.vector_norm(piece, dim=1).sum(0, keepdim=True)
    positive = torch.gt(piece, 0, out=torch.empty_like(piece)).sum(0)
    # About a centre near the mean, float32 sums lose nothing to a mean that is far larger than the spread.
    centre = piece.mean(0)
    gaps = piece.sub_(centre).sum(0)
    return torch.cat([centre, gaps, piece.mul_(piece).sum(0), low, high, positive, norms])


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
