"""Groups shards into sweeps, for an engine that pays for each trip through the model's weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from distcap.format.shard.sample import Sample
from distcap.runtime.feed import ShardWork
from distcap.runtime.progress import Progress

SWEEP_TOKENS = 250_000
"""Enough for a block's arithmetic to hide the next one's load from a fast disk. A kill costs this much."""
_HEAD_START = 1 / 8
"""Of a sweep. With none, the device would wait for the first shard of each sweep to be published."""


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


class Pace:
    """Keeps what a kill would cost to one sweep: a sweep advances only as the one before is published."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._counted = progress, len(progress.planned)
        self._unpublished = self._tokens = 0
        self._swept_before = self._most = 0.0

    def begin(self, shards: Sequence[ShardWork]) -> None:
        tokens = sum(sample.length for work in shards for sample in work.samples)
        self._most = (1 + _HEAD_START) * max(tokens, self._tokens)
        self._unpublished += self._tokens
        self._tokens, self._swept_before = tokens, self._progress.swept

    @property
    def is_ahead(self) -> bool:
        published = self._progress.planned[self._counted :]
        self._counted += len(published)
        self._unpublished -= sum(published)
        swept = self._progress.swept - self._swept_before
        return self._unpublished > 0 and self._unpublished + swept > self._most
