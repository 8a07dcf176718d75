"""The sink is where rows go. A job's is its output folder, which takes each shard as a tar."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics
from distcap.format.shard.writer import Members, ShardWriter
from distcap.runtime.feed import ShardWork
from distcap.storage.folder import Folder


class ShardSink(Protocol):
    """Takes one shard's samples in order, then `commit`. `discard` comes last either way, from any thread."""

    bytes: int

    def add(self, samples: Iterable[tuple[Sample, Members]]) -> None: ...
    def commit(self, statistics: Statistics) -> object: ...
    def discard(self) -> None: ...


class Sink(NamedTuple):
    open: Callable[[ShardWork], ShardSink]
    commits_at_once: int
    """Each runs in a thread, while later shards fill. With 1, shards are committed in order."""


def folder_sink(folder: Folder, plan: Plan) -> Sink:
    return Sink(
        lambda work: ShardWriter(folder, plan, work.shard, work.cursor, work.bytes, work.skipped),
        folder.commits_at_once,
    )
