"""Per-channel statistics of a batch's rows: summed on the device, and finished in float64 on the host."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.format.shard.statistics import Moments
from distcap.model.capture.inputs.layout import OnDevices

_CPU_PIECE_ELEMENTS = 2**18
_CPU_PART_ROWS = 8192  # Its sums in float32 drift over more. A GPU adds in a tree.


def partial_sums(stack: Tensor, chosen: OnDevices | None) -> Iterator[tuple[int, Tensor]]:
    """For each part of the chosen rows of `[hooks, rows, width]`: its length, and a line for each hook."""
    _, rows, width = stack.shape
    index, rows = (None, rows) if chosen is None else (chosen.on(stack.device), len(chosen))
    sums = _flag_sums if stack.dtype == torch.bool else _sums
    if not stack.is_cpu:  # A GPU wants few, large kernels.
        yield rows, sums(iter([stack if index is None else stack.index_select(1, index)]))
        return
    # A CPU makes its passes over a piece that stays in the cache.
    step = max(64, _CPU_PIECE_ELEMENTS // width)

    def pieces(some: Tensor, part: range) -> Iterator[Tensor]:
        for start in part[::step]:
            span = slice(start, min(start + step, part.stop))
            yield some[..., span, :] if index is None else some.index_select(-2, index[span])

    for first in range(0, rows, _CPU_PART_ROWS):
        part = range(first, min(first + _CPU_PART_ROWS, rows))
        together = stack.split(step // len(part)) if step >= 2 * len(part) else stack.unbind()
        yield len(part), torch.vstack([sums(pieces(some, part)) for some in together])


def _column_sums(x: Tensor) -> Tensor:
    # On a CPU a product with ones takes half the time of `sum`.
    return x.new_ones(len(x)) @ x if x.ndim == 2 else x.sum(-2)


def _over_pieces(reduce: Any, parts: list[Tensor]) -> Tensor:
    result: Tensor = parts[0] if len(parts) == 1 else reduce(torch.stack(parts), 0)
    return result


def _sums(pieces: Iterator[Tensor]) -> Tensor:
    """Of pieces `[..., rows, width]`: `[..., 6 * width + 1]`."""
    wide = (piece.float() for piece in pieces)
    first = next(wide)
    memory = first.new_empty(first.shape)
    # About a centre near the mean, float32 sums lose nothing to a mean far larger than the spread.
    centre = first[..., :: max(1, first.shape[-2] // 32), :].mean(-2, keepdim=True)
    lows, highs, sums = [], [], []
    for piece in itertools.chain([first], wide):
        scratch = memory if piece.shape == memory.shape else memory[..., : piece.shape[-2], :]
        lows.append(piece.amin(-2))
        highs.append(piece.amax(-2))
        positive = _column_sums(torch.gt(piece, 0, out=scratch))
        gaps = _column_sums(torch.sub(piece, centre, out=scratch))
        squares = _column_sums(scratch.mul_(scratch))
        norms = torch.linalg.vector_norm(piece, dim=-1).sum(-1, keepdim=True)
        sums.append(torch.cat([gaps, squares, positive, norms], -1))
    # Summed apart and then together: one running sum over all the rows would drift.
    totals = _over_pieces(torch.amin, lows), _over_pieces(torch.amax, highs), _over_pieces(torch.sum, sums)
    return torch.cat([centre.squeeze(-2), *totals], -1)


def _flag_sums(pieces: Iterator[Tensor]) -> Tensor:
    """`[..., width + 1]`: all of a sign's statistics follow from counts."""
    flags = (piece.view(torch.uint8).float() for piece in pieces)
    sums = [torch.cat([_column_sums(x), x.sum(-1).sqrt_().sum(-1, keepdim=True)], -1) for x in flags]
    return _over_pieces(torch.sum, sums)


def finished(count: int, sums: NDArray[Any], width: int) -> Moments:
    if len(sums) == width + 1:
        positive = gaps = squares = sums[:-1]
        centre, low, high = np.zeros(width), positive == count, positive > 0
    else:
        centre, low, high, gaps, squares, positive = sums[:-1].reshape(6, width)
    shift = gaps.astype(np.float64) / count
    return Moments(
        count=count,
        mean=centre + shift,
        squares=np.maximum(squares - shift * gaps, 0),
        min=low.astype(np.float32),
        max=high.astype(np.float32),
        positive=positive.astype(np.int64),
        norm_sum=float(sums[-1]),
    )


def latent_moments(values: NDArray[Any], indices: NDArray[Any], active: NDArray[Any], width: int) -> Moments:
    """Of sparse rows `[rows, K]` with no negative value. On the host: a GPU's scattered sums vary."""
    (count, k), fires = values.shape, values > 0
    fired, latents = values[fires], indices[fires].astype(np.intp)
    positive = np.bincount(latents, minlength=width)
    mean = np.bincount(latents, fired, width) / count
    squares = np.bincount(latents, np.square(fired - mean[latents]), width) + (count - positive) * mean**2
    low, high = np.where(positive == count, np.inf, 0).astype(np.float32), np.zeros(width, np.float32)
    np.minimum.at(low, latents, fired)
    np.maximum.at(high, latents, fired)
    norms = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    unstored = active[active > k] - k
    return Moments(
        count, mean, squares, low, high, positive, float(norms.sum()), len(unstored), int(unstored.sum())
    )
