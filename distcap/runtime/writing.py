"""The third stage: puts batches back in order, gives them to the sink, and commits each whole shard."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics, combined
from distcap.format.shard.writer import Members
from distcap.runtime.engine import PendingRows
from distcap.runtime.feed import ShardWork
from distcap.runtime.progress import Progress
from distcap.runtime.sink import Sink

Spawn = Callable[[Callable[[], None]], Future[None]]


class _OpenShard:
    def __init__(self, sink: Sink, work: ShardWork) -> None:
        self.work = work
        self.sink = sink.open(work)
        self.statistics: Statistics = {}
        self.tokens = 0
        self._early: dict[int, tuple[Sample, Members]] = {}
        self._written = 0

    def add(self, batch: PendingRows) -> None:
        members, statistics = batch.wait()
        self.statistics = combined([self.statistics, statistics])
        self.tokens += sum(sample.length for sample in batch.samples)
        self._early.update(zip(batch.indices, zip(batch.samples, members, strict=True), strict=True))
        ready = []
        while self._written in self._early:
            ready.append(self._early.pop(self._written))
            self._written += 1
        self.sink.add(ready)

    @property
    def whole(self) -> bool:
        return self._written == len(self.work.samples)


class Writing:
    def __init__(self, sink: Sink, progress: Progress, spawn: Spawn) -> None:
        self._sink, self._progress, self._spawn = sink, progress, spawn
        self._unpublished: set[_OpenShard] = set()

    def write(self, batches: Iterable[tuple[ShardWork, PendingRows]]) -> None:
        """When the batches end or fail, whole shards are still published, and a partial one is discarded."""
        commits: deque[Future[None]] = deque()
        shard = None
        try:
            for work, batch in batches:
                if shard is None:
                    self._unpublished.add(shard := _OpenShard(self._sink, work))
                assert shard.work is work, "a shard's batches must cover its samples"
                tokens, size = shard.tokens, shard.sink.bytes
                shard.add(batch)
                self._progress.tokens += shard.tokens - tokens
                self._progress.bytes += shard.sink.bytes - size
                self._progress.padding += batch.padding
                if shard.whole:
                    if len(commits) == self._sink.commits_at_once:
                        commits.popleft().result()
                    commits.append(self._spawn(partial(self._commit, shard)))
                    shard = None
        finally:
            if shard is not None:
                self._discard(shard)

    def _commit(self, shard: _OpenShard) -> None:
        try:
            shard.sink.commit(shard.statistics)
            self._progress.published.append((shard.tokens, shard.sink.bytes))
            self._progress.planned.append(sum(sample.length for sample in shard.work.samples))
        finally:
            self._discard(shard)

    def _discard(self, shard: _OpenShard) -> None:
        shard.sink.discard()
        self._unpublished.discard(shard)

    def abandon(self) -> None:
        """Give up the shards that the storage is too slow to take, so that no upload is left behind."""
        for shard in self._unpublished.copy():  # Other threads change the set, and a copy is atomic.
            self._spawn(partial(self._discard, shard))
