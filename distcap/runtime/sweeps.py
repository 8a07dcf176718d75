"""Groups shards into sweeps, for an engine that pays for each trip through the model's weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from distcap.format.shard.sample import Sample
from distcap.runtime.feed import ShardWork

SWEEP_TOKENS = 250_000
"""Enough for a block's arithmetic to hide the next one's load from a fast disk. A kill costs this much."""


def sweeps(
    shards: Iterable[ShardWork | None], fraction: Callable[[Sequence[Sample]], float]
) -> Iterator[list[ShardWork]]:
    """`fraction` is what a shard takes of a sweep's memory. None says that no shard is about to come."""
    sweep: list[ShardWork] = []
    tokens, taken = 0, 0.0
    for work in shards:
        size = 0 if work is None else fraction(work.samples)
        if sweep and (work is None or taken + size > 1):
            yield sweep
            sweep, tokens, taken = [], 0, 0.0
        if work is not None:
            sweep.append(work)
            tokens, taken = tokens + sum(sample.length for sample in work.samples), taken + size
        if tokens >= SWEEP_TOKENS:
            yield sweep
            sweep, tokens, taken = [], 0, 0.0
    if sweep:
        yield sweep
