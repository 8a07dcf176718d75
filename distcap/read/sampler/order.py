"""The order in which an epoch reads its rows. Any range of it is computed without the ones before.

The shards are partitioned into groups, so that a reader needs few receipts at a time. A group's rows are cut
into strata, and the strata into runs. Each cycle takes one run from every stratum, so a range as long as a
cycle comes from all over the output.
"""

import math
from typing import NamedTuple

import numpy as np

from distcap.read.split import IntArray, part_at, starts_of


class Mixing(NamedTuple):
    run_rows: int
    strata: int
    group_shards: int


class EpochOrder:
    def __init__(self, shard_starts: IntArray, mixing: Mixing, seed: int, epoch: int) -> None:
        self._shard_starts, self._mixing, self._seed = shard_starts, mixing, (epoch, seed)
        counts = np.diff(shard_starts)
        groups = math.ceil(len(counts) / mixing.group_shards)
        # Every `groups` consecutive shards give one shard to each group.
        table = np.arange(math.ceil(len(counts) / groups) * groups).reshape(-1, groups)
        table = np.random.default_rng([0, 0, *self._seed]).permuted(table, axis=1)
        self._groups = [shards[shards < len(counts)] for shards in table.T]
        self._group_starts = starts_of(counts[shards].sum() for shards in self._groups)

    def rows(self, start: int, stop: int) -> IntArray:
        """The rows in this range of the order, sorted."""
        parts = []
        while start < stop:
            group, offset = part_at(self._group_starts, start)
            count = min(stop, int(self._group_starts[group + 1])) - start
            parts.append(self._rows_in_group(group, offset, offset + count))
            start += count
        return np.sort(np.concatenate(parts))

    def _rows_in_group(self, group: int, start: int, stop: int) -> IntArray:
        shards, run_rows = self._groups[group], self._mixing.run_rows
        starts = starts_of(self._shard_starts[shards + 1] - self._shard_starts[shards])
        total, rng = int(starts[-1]), np.random.default_rng([1, group, *self._seed])
        first, after = start // run_rows, -(-stop // run_rows)
        # The rows that fill no whole run come last, and the rotation makes them others in each epoch.
        runs = np.arange(first, after)
        whole = runs < total // run_rows
        if whole.any():
            runs[whole] = _shuffled(runs[whole], total // run_rows, self._mixing.strata, rng)
        rotation = np.random.default_rng([2, group, *self._seed]).integers(total)
        rows = (runs[:, None] * run_rows + np.arange(rotation, rotation + run_rows)).ravel()
        rows = rows[start - first * run_rows : stop - first * run_rows]
        rows[rows >= total] -= total
        rows.sort()
        rows += np.repeat(self._shard_starts[shards] - starts[:-1], np.diff(np.searchsorted(rows, starts)))
        return rows


def _shuffled(indices: IntArray, runs: int, strata: int, rng: np.random.Generator) -> IntArray:
    """`permutation[indices]`, for sorted indices, of a permutation of `range(runs)` that is never built."""
    strata = min(strata, runs)
    cycles, extra = divmod(runs, strata)
    # The strata that are visited first hold one run more, for a last and shorter cycle.
    visited = rng.permutation(strata)
    sizes = np.full(strata, cycles)
    sizes[visited[:extra]] += 1
    shifts = rng.integers(sizes)
    stride = int(rng.integers(cycles // 4, 3 * cycles // 4 + 1))
    while math.gcd(stride, cycles) != 1:
        stride += 1
    cycle_of, stratum = indices // strata, visited[indices % strata]
    lowest = int(cycle_of[0])
    steps = np.array([r * stride % cycles if r < cycles else r for r in range(lowest, int(cycle_of[-1]) + 1)])
    within = (steps[cycle_of - lowest] + shifts[stratum]) % sizes[stratum]
    chosen: IntArray = (np.cumsum(sizes) - sizes)[stratum] + within
    return chosen
