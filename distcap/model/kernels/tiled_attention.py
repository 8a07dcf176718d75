"""Causal attention in tiles of queries, each of which meets only the keys that some of its queries see.

It skips the masked half, which torch's CPU kernel computes at the usual lengths, and it holds one tile's
scores at a time. So it also serves where no fused kernel does, as with Gemma 2's soft cap.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distcap.model.capture.inputs.layout import Cells, Layout, upload
from distcap.model.loading.cpu import has_kernels, uses_onednn

_CPU_TILE, _ACCELERATOR_TILE = 64, 512
_LARGEST_SCORE = 32


class Scoring(NamedTuple):
    """What one layer does with the products of its queries and keys."""

    scale: float
    window: int | None = None
    """A token sees this many, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """`[heads]`: a score that takes part in the softmax, and has no value."""


class Tile(NamedTuple):
    queries: slice
    keys: slice | Tensor
    mask: Tensor
    """`[queries, keys]`, to add to the scores."""
    unmasked: int = 0
    """Every query sees this many of the first keys."""


Attend = Callable[[Tile], Tensor]
"""Gives `[rows, queries, key heads, heads a key head, head width]`."""


class TiledAttention:
    """For one batch. Its layers share the tiles."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """From `[rows, heads, cells, head width]` to `[rows, cells, heads, head width]`."""
        kind = scoring.window, q.dtype, q.device
        if kind not in self._tiles:
            self._tiles[kind] = list(_tiles(self._layout, *kind))
        attend = _fastest_way(q, k, scoring, self._layout)(q, k, v, scoring)
        mixed = q.new_empty(len(q), q.shape[2], k.shape[1], q.shape[1] // k.shape[1], v.shape[-1])
        for tile in self._tiles[kind]:
            mixed[:, tile.queries] = attend(tile)
        return mixed.flatten(2, 3)


def _query_ranges(layout: Layout, size: int) -> Iterator[tuple[Cells, int, int, bool]]:
    """Each tile's first path, start and end, and whether it is all of that one path."""
    gathered: list[tuple[Cells, int]] = []
    for path, own in [*layout.paths, (np.arange(0), size + 1)]:
        if gathered and sum(count for _, count in gathered) + own > size:
            first, count = gathered[0]
            yield first, int(first[-count]), int(gathered[-1][0][-1]) + 1, len(gathered) == 1
            gathered = []
        if own <= size:
            gathered.append((path, own))
        elif len(path):
            end = int(path[-1]) + 1
            yield from ((path, start, min(start + size, end), True) for start in range(end - own, end, size))


def _tiles(layout: Layout, window: int | None, dtype: torch.dtype, device: torch.device) -> Iterator[Tile]:
    positions = layout.positions
    longest = int(positions.max()) + 1
    # Short rows, such as the trial's, are cut in two: the trial must see what the job will run.
    size = min(_CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE, -(-len(positions) // 2))
    window = min(window or longest, longest)
    # Within one sequence a mask depends only on distances, so all such tiles take a view of this one.
    steps = torch.arange(longest + size, device=device)
    distances = steps[:size, None] + longest - steps
    by_distance = _additive((distances >= 0) & (distances < window), dtype)
    # In depth-first order, the cells that see a cell are those from itself up to its `ends`.
    ends = np.zeros_like(positions)
    for path, _ in layout.paths:
        ends[path] = path[-1] + 1
    for path, start, end, one_path in _query_ranges(layout, size):
        before = path[max(0, int(positions[start:end].min()) - window + 1) : positions[start]]
        cells = np.concatenate([before, np.arange(start, end)])
        in_a_run = cells[0] + len(cells) == end
        keys = slice(int(cells[0]), end) if in_a_run else upload(torch.from_numpy(cells), device)
        if one_path:
            mask = by_distance[: end - start, longest - len(before) : longest + end - start]
            yield Tile(slice(start, end), keys, mask, len(before) if len(cells) <= window else 0)
            continue
        queries = np.arange(start, end)[:, None]
        seen = (cells <= queries) & (queries < ends[cells]) & (positions[queries] - positions[cells] < window)
        yield Tile(slice(start, end), keys, _additive(upload(torch.from_numpy(seen), device), dtype))


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)


def _take(x: Tensor, axis: int, keys: slice | Tensor) -> Tensor:
    if isinstance(keys, slice):
        return x.narrow(axis, keys.start, keys.stop - keys.start)
    return x.index_select(axis, keys)


def _has_fast_products(q: Tensor) -> bool:
    return q.dtype == torch.float32 or not q.is_cpu or has_kernels(q.dtype)


def _fastest_way(
    q: Tensor, k: Tensor, scoring: Scoring, layout: Layout
) -> Callable[[Tensor, Tensor, Tensor, Scoring], Attend]:
    if scoring.softcap or scoring.sinks is not None or not q.is_cpu:
        return _by_products
    if q.dtype == torch.bfloat16 and _has_fast_products(q):
        return _by_products
    # oneDNN compiles a kernel for each shape, which does not pay where every batch has other lengths.
    recurs, shares_keys = len(layout.paths) == 1 and q.shape[2] % _CPU_TILE == 0, q.shape[1] > k.shape[1]
    if q.dtype == torch.float32 and recurs and shares_keys and uses_onednn(q.dtype) and _convolutions_work():
        return _by_convolutions
    return _by_kernel


@cache
def _convolutions_work() -> bool:
    """The trial's sequences are too short to take that way, so it has a trial of its own."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 6, 8, generator=generator) for heads in (4, 2, 2))
    tile = Tile(slice(3, 6), slice(0, 6), torch.full((3, 6), -torch.inf).triu_(4), 3)
    try:
        found, expected = (way(q, k, v, Scoring(0.5))(tile) for way in (_by_convolutions, _by_kernel))
    except RuntimeError:  # This torch has no oneDNN.
        return False
    return torch.allclose(found, expected, atol=1e-5)


def _by_kernel(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Attend:
    def attend(tile: Tile) -> Tensor:
        seen = q[:, :, tile.queries], _take(k, 2, tile.keys), _take(v, 2, tile.keys)
        mixed = functional.scaled_dot_product_attention(
            *seen, tile.mask, scale=scoring.scale, enable_gqa=k.shape[1] != q.shape[1]
        )
        return torch.unflatten(mixed.transpose(1, 2), 2, (k.shape[1], -1))

    return attend


def _by_products(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Attend:
    """On a CPU, twice as fast in bfloat16, where the fused kernel does not use the CPU's own instructions."""
    rows, key_heads = k.shape[:2]
    # A fused kernel keeps scores in float32, and large ones, as Pythia and Qwen have, need that. Models with
    # a soft cap or sinks have no such kernel, and round their own scores.
    needs_range = not scoring.softcap and scoring.sinks is None
    dtype = q.dtype if _has_fast_products(q) and (q.is_cpu or not needs_range) else torch.float32
    scale = scoring.scale / (scoring.softcap or 1)
    queries = torch.mul(q.to(dtype), scale, out=q.new_empty(q.shape, dtype=dtype))
    queries = queries.unflatten(1, (key_heads, -1)).flatten(end_dim=1)
    keys, values = (x.to(dtype).flatten(end_dim=1) for x in (k, v))

    def attend(tile: Tile) -> Tensor:
        scores = torch.bmm(queries[:, :, tile.queries].flatten(1, 2), _take(keys, 1, tile.keys).mT)
        if scoring.softcap:
            scores.tanh_().mul_(scoring.softcap)
        by_head = scores.view(rows, -1, *tile.mask.shape)
        by_head[..., tile.unmasked :] += tile.mask[:, tile.unmasked :]
        if needs_range and dtype != torch.float32 and scores[:, ::8].amax(-1).abs().max() > _LARGEST_SCORE:
            return _by_kernel(q, k, v, scoring)(tile)
        if scoring.sinks is None:
            weights = torch.softmax(scores, -1, out=scores)
        else:
            sinks = scoring.sinks.to(dtype)[:, None, None].expand(*by_head.shape[:-1], 1)
            weights = torch.cat([by_head, sinks], -1).softmax(-1).view(*scores.shape[:-1], -1)[..., :-1]
        mixed = torch.bmm(weights, _take(values, 1, tile.keys))
        return mixed.view(rows, key_heads, -1, len(tile.mask), v.shape[-1]).permute(0, 3, 1, 2, 4)

    return attend


def _by_convolutions(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Attend:
    """For shared keys in float32, where oneDNN is faster than MKL, which torch's own products go to."""
    rows, key_heads = k.shape[:2]
    queries = q.unflatten(1, (key_heads, -1)).permute(3, 2, 0, 1, 4).contiguous().flatten(2, 3)
    keys, values = (k * scoring.scale).flatten(end_dim=1), v.flatten(end_dim=1).mT.contiguous()

    def attend(tile: Tile) -> Tensor:
        scores = _grouped_product(queries[tile.queries], _take(keys, 1, tile.keys))
        scores[..., tile.unmasked :] += tile.mask[:, None, None, tile.unmasked :]
        mixed = _grouped_product(torch.softmax(scores, -1, out=scores), _take(values, 2, tile.keys))
        return torch.unflatten(mixed, 2, (rows, key_heads)).permute(2, 0, 3, 1, 4)

    return attend


def _grouped_product(x: Tensor, weights: Tensor) -> Tensor:
    """`[a, b, groups, inputs]` by `[groups, outputs, inputs]`, as a convolution: oneDNN's batched product."""
    groups, _, inputs = weights.shape
    image, filters = x.flatten(2)[None].permute(0, 3, 1, 2), weights.reshape(-1, inputs, 1, 1)
    product = torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), groups)
    return torch.unflatten(product[0].permute(1, 2, 0), 2, (groups, -1))
