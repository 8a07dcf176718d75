"""The source of work: reads this rank's lanes, and yields the shards that it still has to write."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from distcap.errors import DistcapError
from distcap.format.names import LaneId, ShardId
from distcap.format.output.inventory import (
    LaneEnd,
    LaneInventory,
    list_lane_records,
    list_tars,
    take_inventory,
)
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.plan.job_plan import Plan, ShardLimits, rounds_of
from distcap.format.records import REPAIR, DamageError
from distcap.format.shard.receipt import Receipt, input_digest
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.fingerprint import with_budget_of
from distcap.job.schema import Job
from distcap.runtime.plan.cuts import SampleSizes, cut_shards
from distcap.runtime.plan.slices import Slices
from distcap.storage.folder import Folder

if TYPE_CHECKING:
    from distcap.data.stream.lanes import Lanes

# Opening a lane anew can mean decompressing files from their start, so short gaps are read through.
_WORTH_SKIPPING = 16
_FEW_LANES = 4


class ShardWork(NamedTuple):
    shard: ShardId
    cursor: Cursor | None
    samples: list[Sample]
    bytes: int


def own_lanes(plan: Plan, share: int, shares: int) -> list[LaneId]:
    """Validation first: it is small, and training can then start on a job that is still running."""
    slices = Slices(plan.loads, shares)
    lanes = [lane for lane in plan.lanes if share in slices.shares_of(lane.number)]
    return sorted(lanes, key=lambda lane: lane.split == "train")


class Feed:
    def __init__(self, job: Job, folder: Folder, plan: Plan, share: int, shares: int) -> None:
        self._folder, self._plan, self._share = folder, plan, share
        self._slices, self._rounds = Slices(plan.loads, shares), plan.rounds
        self._sizes = SampleSizes(plan.selections)
        self.lanes = own_lanes(plan, share, shares)
        records = list_lane_records(folder)
        self._unfinished = [lane for lane in self.lanes if lane.summary_path not in records]
        # Earlier rounds count as the first job did, also where the budget has been removed since.
        self._job = with_budget_of(job, plan.first.job)
        self._source = self._open_source() if self._unfinished else None

    def _open_source(self) -> "Lanes":
        from distcap.data.stream.lanes import Lanes  # Slow to import, and loads the tokenizer.

        assert self._plan.data is not None
        return Lanes(self._job, self._plan.data, upcoming=sorted({lane.number for lane in self._unfinished}))

    def is_mine(self, shard: ShardId) -> bool:
        return self._slices.share_of(shard) == self._share

    def bytes_finished(self) -> int:
        """Of this rank's slice."""
        every = list_tars(self._folder) if len(self.lanes) > _FEW_LANES else None
        return sum(
            entry.size
            for lane in self.lanes
            for number, entry in (list_tars(self._folder, lane) if every is None else every)[lane].items()
            if self.is_mine(ShardId(lane, number))
        )

    def shards(self, check: Callable[[], None]) -> Iterator[ShardWork]:
        for lane in self._unfinished:
            yield from self.lane_shards(take_inventory(self._folder, lane), self.is_mine, check)

    def lane_shards(
        self, inventory: LaneInventory, wants: Callable[[ShardId], bool], check: Callable[[], None]
    ) -> Generator[ShardWork, None, None]:
        """The missing shards of any lane that `wants` chooses."""
        lane, finished = inventory.lane, inventory.finished
        if damaged := inventory.without_receipt:
            raise DamageError(
                "has no receipt", key=self._folder.where(ShardId(lane, damaged[0]).path), remedy=REPAIR
            )
        numbers = range(inventory.end.shards) if inventory.end else itertools.count()
        stream, passed = None, 0
        try:
            for wanted in (n for n in numbers if n not in inventory.tars and wants(ShardId(lane, n))):
                before = finished[: bisect_left(finished, wanted)][-1:]
                if stream is None or (before and before[0] - passed >= _WORTH_SKIPPING):
                    if stream is not None:
                        stream.close()
                    stream = self._read(inventory, inventory.receipt(before[0]) if before else None, check)
                work = next((work for work in stream if work.shard.number == wanted), None)
                if work is None:
                    return
                passed = wanted
                yield work
        finally:
            if stream is not None:
                stream.close()

    def _read(
        self, inventory: LaneInventory, start: Receipt | None, check: Callable[[], None]
    ) -> Generator[ShardWork, None, None]:
        """Every shard from a finished one on, which is read again to see that the lane still gives it."""
        lane = inventory.lane
        cursor: Cursor | None = start.cursor if start else None
        number = start.shard.shard.number if start else 0
        counts = LaneCounts()
        self._source = self._source or self._open_source()
        for budget, limits in self._stretches(lane):
            with closing(self._source.open(lane.split, lane.number, cursor, budget)) as reader:
                for cut in cut_shards(_checked(reader, check), self._sizes.cost, limits):
                    if start and input_digest(sample.input for sample in cut.samples) != start.input_digest:
                        raise self._changed(lane)
                    yield ShardWork(ShardId(lane, number), cursor, cut.samples, cut.bytes)
                    start, cursor, number = None, cut.samples[-1].cursor, number + 1
            cursor, counts = reader.end, reader.counts
        if start or (inventory.end and inventory.end.shards != number):
            raise self._changed(lane)
        end = LaneEnd(fingerprint=self._plan.fingerprint, shards=number, counts=counts)
        self._folder.create(lane.end_path, end.to_bytes())

    def _stretches(self, lane: LaneId) -> list[tuple[int | None, ShardLimits]]:
        """Each round's budget and limits, so that a lane is always cut alike. None is the plan's budget."""
        numbers = rounds_of(self._rounds, lane.number) if lane.split == "train" else [0]
        return [
            (
                None if number == numbers[-1] else self._rounds[number].budgets[lane.number],
                self._rounds[number].limits,
            )
            for number in numbers
        ]

    def _changed(self, lane: LaneId) -> DistcapError:
        return DistcapError(
            f"lane {lane} no longer gives the tokens that are stored in {self._folder.name}: the source, the "
            "tokenizer or a library has changed. Restore it, or choose a new output."
        )


def _checked(samples: Iterator[Sample], check: Callable[[], None]) -> Iterator[Sample]:
    for sample in samples:
        check()
        yield sample
