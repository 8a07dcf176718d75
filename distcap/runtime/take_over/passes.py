"""Writes a rank's own share under claims, and then passes over the lanes that are still unfinished."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial

from distcap.format.names import LaneId, ShardId
from distcap.format.output.growth import is_superseded
from distcap.format.output.inventory import list_checksums, list_lane_records, read_lane_end, take_inventory
from distcap.format.output.losses import reopen
from distcap.format.output.manifest import Manifest
from distcap.format.output.merge import merge
from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Statistics
from distcap.format.shard.writer import Members
from distcap.job.quantities import counted
from distcap.runtime.feed import Feed, ShardWork
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal
from distcap.runtime.sink import ShardSink, folder_sink
from distcap.runtime.stages import LoadEngine, Stages, WorkSource
from distcap.runtime.take_over.claims import ShardClaims
from distcap.storage.folder import Folder

# These two bound what an idle rank asks of the storage, however many lanes and ranks there are.
_MOST_BUSY_LANES = 8
_MOST_MISSES_IN_A_ROW = 32
_POLLS = 10


class _ClaimedShard:
    """A shard's sink, which ends the claim once the shard is published."""

    def __init__(self, sink: ShardSink, shard: ShardId, claims: ShardClaims) -> None:
        self._sink, self._shard, self._claims = sink, shard, claims
        self.bytes = 0

    def add(self, samples: Iterable[tuple[Sample, Members]]) -> None:
        self._sink.add(samples)
        self.bytes = self._sink.bytes

    def commit(self, statistics: Statistics) -> None:
        self._sink.commit(statistics)
        self.bytes = self._sink.bytes
        self._claims.published(self._shard)

    def discard(self) -> None:
        self._sink.discard()


class TakeOver:
    """A rank leaves an unfinished job only after seeing another publish a shard, later than its own last.

    That one then makes a pass of its own, so the last rank alive finishes the job.
    """

    def __init__(
        self, folder: Folder, plan: Plan, feed: Feed, load: LoadEngine, progress: Progress, stop: StopSignal
    ) -> None:
        self._folder, self._plan, self._feed = folder, plan, feed
        self._load, self._progress, self._stop = load, progress, stop
        self._claims = ShardClaims(folder)
        self._taken_over = 0
        # Of the present pass:
        self._claimed = self._misses = 0
        self._opened: list[LaneId] = []
        self._left_to_others: list[ShardId] = []

    def run(self, note: Callable[[str], None]) -> Manifest | None:
        """The manifest, unless other ranks are finishing the job or a new round has been opened."""
        folder, plan = self._folder, self._plan
        self._write(self._own_shards)
        manifest, previous = merge(folder, plan, self._feed.lanes), None
        while manifest is None and not is_superseded(folder, plan):
            lanes = self._unfinished_lanes()
            if not lanes:
                reopen(folder, plan.lanes, has_manifest=False)  # Another share's shards may have been lost.
                lanes = self._unfinished_lanes()
            self._claimed, self._opened, self._left_to_others = 0, [], []
            self._write(partial(self._unclaimed_shards, lanes))
            manifest = merge(folder, plan, self._opened)
            if manifest is None and not self._claimed:
                if self._left_to_others and self._others_finish():
                    # If those were the last shards, this rank stays for any round that follows.
                    # One that never had work just leaves: a thousand of them would each list the output.
                    waited_for = list(dict.fromkeys(shard.lane for shard in self._left_to_others))
                    manifest = merge(folder, plan, waited_for) if self._progress.published else None
                    break
                if not self._left_to_others and set(lanes) == previous:
                    break  # Nothing to write, yet no manifest: NFS may be listing from its cache.
                previous = set(lanes)
        note(f"took over {counted(self._taken_over, 'shard')} of other shares")
        return manifest

    def _write(self, source: WorkSource) -> None:
        plain = folder_sink(self._folder, self._plan)
        sink = plain._replace(open=lambda work: _ClaimedShard(plain.open(work), work.shard, self._claims))
        with self._claims.kept_alive():
            Stages(source, self._load, sink, self._progress, self._stop, self._admit).run()
        self._folder.before_writing()

    def _admit(self, work: ShardWork) -> bool:
        if not self._claims.take(work.shard):
            self._misses += 1
            self._left_to_others.append(work.shard)
            return False
        self._claimed, self._misses = self._claimed + 1, 0
        if not self._feed.is_mine(work.shard):
            self._taken_over += 1
            self._progress.expected_tokens += sum(sample.length for sample in work.samples)
        return True

    def _own_shards(self, check: Callable[[], None]) -> Iterator[ShardWork]:
        """Until others are far ahead. A pass then skips what they wrote, where this would tokenise it all."""
        for work in self._feed.shards(check):
            yield work
            if self._misses >= _MOST_MISSES_IN_A_ROW:
                return

    def _unfinished_lanes(self) -> list[LaneId]:
        """This rank's own; then those that nobody has read to the end, as they have the most work left."""
        records, own = list_lane_records(self._folder), set(self._feed.lanes)
        lanes = [lane for lane in self._plan.lanes if lane.summary_path not in records]
        random.Random().shuffle(lanes)  # Spreads the ranks. Who writes a shard makes no difference to it.
        return sorted(lanes, key=lambda lane: (lane not in own, lane.end_path in records))

    def _unclaimed_shards(self, lanes: list[LaneId], check: Callable[[], None]) -> Iterator[ShardWork]:
        busy, own = 0, set(self._feed.lanes)
        for lane in lanes:
            check()
            claimed, left, self._misses = self._claimed, len(self._left_to_others), 0
            self._claims.refresh(lane)
            if not self._is_all_claimed(lane):
                self._opened.append(lane)
                inventory = take_inventory(self._folder, lane)
                with closing(self._feed.lane_shards(inventory, self._is_free, check)) as shards:
                    for work in shards:
                        yield work
                        if self._misses >= _MOST_MISSES_IN_A_ROW and lane not in own:
                            break  # The lane has ranks enough.
            busy += self._claimed == claimed and len(self._left_to_others) > left and lane not in own
            if busy == _MOST_BUSY_LANES:
                return

    def _is_all_claimed(self, lane: LaneId) -> bool:
        """Told from receipts, since on a disk a listing of one lane's tars reads the names of all."""
        if (end := read_lane_end(self._folder, lane)) is None:
            return False
        receipts = list_checksums(self._folder, lane)
        missing = (ShardId(lane, number) for number in range(end.shards) if number not in receipts)
        return end.shards > len(receipts) and not any(map(self._is_free, missing))

    def _is_free(self, shard: ShardId) -> bool:
        if held := self._claims.is_held(shard):
            self._left_to_others.append(shard)
        return not held

    def _others_finish(self) -> bool:
        """Whether the shards that were left to other ranks all appear before their claims run out."""
        self._progress.turn_to("waiting_for_data")
        for shard in dict.fromkeys(self._left_to_others):
            while not self._folder.exists(shard.path):
                if not self._claims.is_held(shard):
                    return False
                time.sleep(self._claims.patience / _POLLS)
                if self._claims.is_withdrawn(shard) and not self._folder.exists(shard.path):
                    return False
        return True
