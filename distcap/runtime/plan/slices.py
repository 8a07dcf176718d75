"""Which share writes which shard. It needs no count of shards, so no rank waits to be told."""

from distcap.format.names import ShardId

_BITS = 48


def _mirrored(number: int) -> int:
    return int(f"{number:0{_BITS}b}"[::-1], 2)


def share_of(shard: ShardId, lanes: int, shares: int) -> int:
    """Mirrored bits spread any prefix of a lane evenly over the lane's shares. In integers, to be exact."""
    return ((shard.lane.number << _BITS) + _mirrored(shard.number)) * shares // (lanes << _BITS)


def lanes_of(share: int, lanes: int, shares: int) -> range:
    """The lanes in which a share can have shards."""
    return range(share * lanes // shares, -(-(share + 1) * lanes // shares))
