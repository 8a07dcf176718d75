"""Which share writes which shard. It needs no count of shards, so no rank waits to be told."""

from collections.abc import Sequence
from itertools import accumulate

from distcap.format.names import ShardId

_BITS = 48


def _mirrored(number: int) -> int:
    return int(f"{number:0{_BITS}b}"[::-1], 2)


class Slices:
    """Lanes lie side by side, each as wide as its load, and the shares divide that width evenly."""

    def __init__(self, loads: Sequence[int], shares: int) -> None:
        self._edges, self._shares = [0, *accumulate(loads)], shares

    def share_of(self, shard: ShardId) -> int:
        """Mirrored bits spread any prefix of a lane evenly over its shares. In integers, to be exact."""
        return self._share_at(shard.lane.number, _mirrored(shard.number))

    def shares_of(self, lane: int) -> range:
        """Those that can have shards in a lane."""
        return range(self._share_at(lane, 0), self._share_at(lane, 2**_BITS - 1) + 1)

    def _share_at(self, lane: int, fraction: int) -> int:
        start, end = self._edges[lane : lane + 2]
        place = (start << _BITS) + fraction * (end - start)
        return min(self._shares - 1, place * self._shares // (max(1, self._edges[-1]) << _BITS))
