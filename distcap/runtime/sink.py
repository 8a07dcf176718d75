"""The sink is where rows go. A job's is its output folder, which takes each shard as a tar."""

from collections.abc import Iterable
from typing import Protocol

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


class Sink(Protocol):
    commits_at_once: int
    """Each runs in a thread, while later shards fill. With 1, shards are committed in order."""

    def open(self, work: ShardWork) -> ShardSink: ...


class FolderSink:
    def __init__(self, folder: Folder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self.commits_at_once = folder.commits_at_once

    def open(self, work: ShardWork) -> ShardSink:
        return ShardWriter(self._folder, self._plan, work.shard, work.cursor, work.bytes)
