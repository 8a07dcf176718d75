"""Measures median norms, moments and covariances by reading rows, for filters and decoders."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch

from distcap.errors import DistcapError
from distcap.format.shard.statistics import Moments
from distcap.read.arguments import require_memory
from distcap.read.decoding import (
    Normalize,
    RowDecoder,
    Scaling,
    check_dtype,
    check_normalize,
    has_norm,
    is_narrow,
    refuse_overflow,
    row_norms,
)
from distcap.read.hooks import StoredHook
from distcap.read.rows import Skip
from distcap.read.sampler.batches import RowFilter, scan

_MEDIAN_ROWS = 16_384
_SAMPLE_ROWS = 65_536
_ROWS_PER_CHANNEL = 32  # For whitening, whose error grows with the width over the rows.
_MATRICES_ALIVE = 3


def row_filter(hooks: Sequence[StoredHook], skip: Skip, max_norm: float | None) -> RowFilter:
    """A median comes from a fixed sample, so every rank and every seed leaves out the same rows."""
    if max_norm is None:
        return RowFilter(skip)
    decoders = {
        hook: RowDecoder(hook.name, hook.record, sparse=True) for hook in hooks if has_norm(hook.record)
    }
    if not decoders:
        raise DistcapError(
            f"{hooks[0].name!r} holds signs or logits, which have no norm. Leave out max_norm."
        )
    norms = np.concatenate(
        [
            [row_norms(hook.record, members) for hook, members in zip(decoders, batch, strict=True)]
            for batch, _ in scan(decoders, RowFilter(), _MEDIAN_ROWS).encoded()
        ],
        axis=1,
    )
    limits = dict(zip(decoders, (max_norm * np.median(norms, axis=1)).tolist(), strict=True))
    for hook, limit in limits.items():
        if not limit:
            raise DistcapError(
                f"most rows of {hook.name!r} are zero, so max_norm would leave out all the others",
                remedy="Leave it out.",
            )
    return RowFilter(skip, limits)


def decoders_for(
    hooks: Sequence[StoredHook],
    rows: RowFilter,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    normalize: Normalize | None = None,
    sparse: bool = False,
) -> dict[StoredHook, RowDecoder]:
    check_dtype(dtype)
    if sparse and not any(hook.record.is_top_k for hook in hooks):
        raise DistcapError(
            f"sparse=True is for a top-k store, and {hooks[0].name!r} is read as {hooks[0].record.store}",
            remedy="Leave it out.",
        )
    scalings: Mapping[StoredHook, Scaling] = {}
    if normalize is not None:
        for hook in hooks:
            check_normalize(normalize, hook.name, hook.record, sparse)
        scalings = _scalings(hooks, rows, normalize)
    return {
        hook: RowDecoder(
            *(hook.name, hook.record, dtype, device),
            scaling=scalings.get(hook),
            sparse=sparse,
            may_overflow=normalize is None and _may_overflow(hook, rows, dtype),
        )
        for hook in hooks
    }


def _may_overflow(hook: StoredHook, rows: RowFilter, dtype: torch.dtype | None) -> bool:
    """Refuses at once where the stored statistics are those of the rows served."""
    if dtype is None or not is_narrow(dtype):
        return False
    peak = hook.peak(rows.skip.special)
    if rows.has_stored_statistics:
        refuse_overflow(hook.name, peak, dtype)
    return peak > torch.finfo(dtype).max


def _scalings(
    hooks: Sequence[StoredHook], rows: RowFilter, normalize: Normalize
) -> dict[StoredHook, Scaling]:
    if normalize == "sample":
        return dict.fromkeys(hooks, Scaling())
    if normalize == "whiten":
        count = max(_SAMPLE_ROWS, _ROWS_PER_CHANNEL * max(hook.record.width for hook in hooks))
        sums = covariances(hooks, rows, count)
        return {hook: Scaling.whitening(*sums.pop(hook).result()) for hook in hooks}
    if rows.has_stored_statistics:
        moments = [hook.moments(rows.skip.special) for hook in hooks]
    else:
        parts = ([Moments.of(x.numpy()) for x in batch] for batch in _dense(hooks, rows, _SAMPLE_ROWS))
        moments = functools.reduce(lambda total, more: list(map(operator.add, total, more)), parts)
    return {hook: Scaling.from_moments(normalize, m) for hook, m in zip(hooks, moments, strict=True)}


class Covariance:
    """Summed in float64 about the first rows' mean, so that a large mean costs no precision."""

    def __init__(self, width: int) -> None:
        self._count = 0
        self._origin, self._sum = torch.zeros(2, width, dtype=torch.float64)
        self._products = torch.zeros(width, width, dtype=torch.float64)

    def add(self, rows: torch.Tensor) -> None:
        rows = rows.double()
        if not self._count:
            self._origin = rows.mean(0)
        rows -= self._origin
        self._count += len(rows)
        self._sum += rows.sum(0)
        self._products.addmm_(rows.T, rows)

    def result(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean, and the covariance dividing by the count."""
        gap = self._sum / self._count
        return self._origin + gap, (self._products / self._count).addr_(gap, gap, alpha=-1)


def covariances(
    hooks: Sequence[StoredHook], rows: RowFilter, max_rows: int | None
) -> dict[StoredHook, Covariance]:
    sizes = [8 * hook.record.width**2 for hook in hooks]
    require_memory(
        sum(sizes) + _MATRICES_ALIVE * max(sizes),
        f"the covariance of {hooks[0].name!r}",
        "Choose fewer or narrower hooks.",
    )
    sums = {hook: Covariance(hook.record.width) for hook in hooks}
    for batch in _dense(hooks, rows, max_rows):
        for total, x in zip(sums.values(), batch, strict=True):
            total.add(x)
    return sums


def _dense(
    hooks: Sequence[StoredHook], rows: RowFilter, max_rows: int | None
) -> Iterator[list[torch.Tensor]]:
    decoders = {hook: RowDecoder(hook.name, hook.record, torch.float32) for hook in hooks}
    return (cast(list[torch.Tensor], batch) for batch, _ in scan(decoders, rows, max_rows))
