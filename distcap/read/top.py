"""The strongest rows of every channel, in one pass. Its memory grows with width times k alone."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.job.quantities import counted
from distcap.read.arguments import require_memory
from distcap.read.decoding import RowDecoder, TopK
from distcap.read.hooks import StoredHook
from distcap.read.rows import Skip
from distcap.read.sampler.batches import RowFilter, scan
from distcap.read.split import IntArray, is_pair

Values = NDArray[np.float32]

_STEP_CELLS = 1_000_000
_BYTES_PER_RESULT = 200  # Itself, up to three times as many candidates, and the copies that sorting makes.


def top_rows(hook: StoredHook, k: int, skip_special: bool) -> tuple[torch.Tensor, torch.Tensor]:
    record = hook.record
    if k > (count := hook.rows(skip_special)):
        raise DistcapError(f"k={k:,} is more than the {counted(count, 'row')} of {hook.name!r}. Lower it.")
    require_memory(_BYTES_PER_RESULT * record.width * k, f"{k:,} rows of each channel", "Lower k.")
    decoder = RowDecoder(hook.name, record, torch.float32, sparse=True)
    best = ChannelLeaders(record.width, k)
    for (batch,), rows in scan({hook: decoder}, RowFilter(Skip(skip_special))):
        if not isinstance(batch, TopK):
            best.add_dense(batch.numpy(), rows)
        else:
            best.add_sparse(
                batch.values.numpy(), batch.indices.numpy(), rows, rest_is_zero=not is_pair(record)
            )
    best.settle()
    return torch.from_numpy(best.values), torch.from_numpy(best.rows)


class ChannelLeaders:
    """Each channel's k highest values so far. Rows must come in order: of equal values, the earliest wins.

    A value above its channel's k-th is a candidate, and candidates wait until they are worth a sort.
    """

    def __init__(self, width: int, k: int) -> None:
        self.values = np.full((width, k), -np.inf, np.float32)
        self.rows = np.full((width, k), -1, np.int64)
        self._width, self._k = width, k
        self._floor = self.values[:, -1].copy()
        self._waiting: list[tuple[IntArray, Values, IntArray]] = []
        self._waiting_count = self._seen = 0

    def add_dense(self, values: Values, rows: IntArray) -> None:
        while len(rows):
            step = self._step(self._width)
            at, channels = np.nonzero(values[:step] > self._floor)
            self._offer(channels, values[at, channels], rows[at], len(rows[:step]))
            values, rows = values[step:], rows[step:]

    def add_sparse(self, values: Values, indices: IntArray, rows: IntArray, *, rest_is_zero: bool) -> None:
        while len(rows):
            # Only the channels in which a zero could still win are made dense, and soon few are left.
            dense = np.flatnonzero((self._floor < 0) & rest_is_zero)
            step = self._step(len(dense) + values.shape[1])
            some, channels = _with_zeros(values[:step], indices[:step], dense, self._width)
            at, slots = np.nonzero(some > self._floor[channels])
            self._offer(channels[at, slots], some[at, slots], rows[at], len(some))
            values, indices, rows = values[step:], indices[step:], rows[step:]

    def _step(self, columns: int) -> int:
        """Steps double at first, so that the floors rise before most rows are compared with them."""
        return max(1, min(_STEP_CELLS // columns, max(self._k, self._seen)))

    def _offer(self, channels: IntArray, values: Values, rows: IntArray, seen: int) -> None:
        self._seen += seen
        if len(rows):
            self._waiting.append((channels, values, rows))
            self._waiting_count += len(rows)
        if self._waiting_count >= self.values.size:
            self.settle()

    def settle(self) -> None:
        held = np.repeat(np.arange(self._width), self._k), self.values.ravel(), self.rows.ravel()
        channels, values, rows = map(np.concatenate, zip(held, *self._waiting, strict=True))
        order = np.lexsort((-values, channels))
        firsts = np.searchsorted(channels[order], np.arange(self._width))
        chosen = order[firsts[:, None] + np.arange(self._k)]
        self.values, self.rows = values[chosen], rows[chosen]
        self._floor = self.values[:, -1].copy()
        self._waiting, self._waiting_count = [], 0


def _with_zeros(
    values: Values, indices: IntArray, dense: NDArray[Any], width: int
) -> tuple[Values, IntArray]:
    """The pairs, and then a zero for each of the `dense` channels: -inf where the row has that channel."""
    if not len(dense):
        return values, indices
    column_of = np.full(width, len(dense))
    column_of[dense] = np.arange(len(dense))
    zeros = np.zeros((len(values), len(dense) + 1), np.float32)
    np.put_along_axis(zeros, column_of[indices], -np.inf, axis=1)
    channels = np.broadcast_to(dense, (len(values), len(dense)))
    return np.hstack([values, zeros[:, :-1]]), np.hstack([indices, channels])
