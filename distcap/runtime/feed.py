"""The source of work: reads this rank's lanes, and yields the shards that it still has to write."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from distcap.data.stream.decoding import decoded
from distcap.errors import DistcapError
from distcap.format.names import LaneId, ShardId
from distcap.format.output.inventory import (
    LaneEnd,
    LaneInventory,
    list_lane_records,
    list_tars_of,
    read_lane_end,
    take_inventory,
)
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.plan.job_plan import Plan, Round, rounds_of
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


class ShardWork(NamedTuple):
    shard: ShardId
    cursor: Cursor | None
    samples: list[Sample]
    bytes: int
    skipped: Sequence[Sample] = ()
    """Those that were cut into this shard, and then did not decode."""

    def decoded(self, check: Callable[[], None]) -> "ShardWork":
        samples = decoded(self.samples, check)
        kept = {sample.ordinal for sample in samples} if len(samples) < len(self.samples) else None
        skipped = [] if kept is None else [sample for sample in self.samples if sample.ordinal not in kept]
        return self._replace(samples=samples, skipped=skipped)


class _Start(NamedTuple):
    number: int = 0
    cursor: Cursor | None = None
    receipt: Receipt | None = None
    """That shard's, if it is finished."""


def own_lanes(plan: Plan, share: int, shares: int) -> list[LaneId]:
    """Validation first: it is small, and training can then start on a job that is still running."""
    slices = Slices(plan.loads, shares)
    lanes = [lane for lane in plan.lanes if share in slices.shares_of(lane.number)]
    return sorted(lanes, key=lambda lane: lane.split == "train")


class Feed:
    def __init__(
        self, job: Job, folder: Folder, plan: Plan, share: int, shares: int, earlier: "Feed | None" = None
    ) -> None:
        """What the feed of an `earlier` round has read of the source is not read again."""
        self._folder, self._plan, self._share = folder, plan, share
        self._slices, self._rounds = Slices(plan.loads, shares), plan.rounds
        self._sizes = SampleSizes(plan.selections)
        self.lanes = own_lanes(plan, share, shares)
        records = list_lane_records(folder)
        self._unfinished = [lane for lane in self.lanes if lane.summary_path not in records]
        # Earlier rounds count as the first job did, also where the budget has been removed since.
        self._job = with_budget_of(job, plan.first.job)
        self._sources: dict[str | None, Lanes] = earlier._sources if earlier else {}
        self._source_budgets: list[int | None] = self._rounds[-1].budgets
        if earlier and self._sources:
            self._source_budgets = earlier._source_budgets
        if self._unfinished:
            self._source_of(self._rounds[-1])

    def _source_of(self, in_round: Round) -> "Lanes":
        """All rounds have the same one, unless it is another job's output and has grown."""
        from distcap.data.stream.lanes import Lanes  # Slow to import, and loads the tokenizer.

        if in_round.source not in self._sources:
            assert self._plan.data is not None
            data = self._plan.data.with_budgets("train", self._source_budgets).with_revision(in_round.source)
            upcoming = sorted({lane.number for lane in self._unfinished})
            place = self._plan.selections.with_rows
            self._sources[in_round.source] = Lanes(self._job, data, upcoming=upcoming, place=place)
        return self._sources[in_round.source]

    def is_mine(self, shard: ShardId) -> bool:
        return self._slices.share_of(shard) == self._share

    def bytes_finished(self) -> int:
        """Of this rank's slice."""
        return sum(
            entry.size
            for lane, tars in list_tars_of(self._folder, self.lanes).items()
            for number, entry in tars.items()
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
                    stream = self._read(inventory, self._start(inventory, wanted, before), check)
                work = next((work for work in stream if work.shard.number == wanted), None)
                if work is None:
                    return
                passed = wanted
                yield work
        finally:
            if stream is not None:
                stream.close()

    def _start(self, inventory: LaneInventory, wanted: int, before: list[int]) -> _Start:
        """A finished shard is read again, to see that the lane still gives it. Making up spares that work."""
        lane = inventory.lane
        if self._plan.makes_up(lane.round) and (earlier := rounds_of(self._rounds, lane.number)[:-1]):
            end = read_lane_end(self._folder, LaneId(lane.split, lane.number, earlier[-1]))
            if end is not None and end.cursor is not None and end.shards == wanted:
                return _Start(wanted, end.cursor)
        if not before:
            return _Start()
        receipt = inventory.receipt(before[0])
        return _Start(before[0], receipt.cursor, receipt)

    def _read(
        self, inventory: LaneInventory, start: _Start, check: Callable[[], None]
    ) -> Generator[ShardWork, None, None]:
        lane, (number, cursor, receipt) = inventory.lane, start
        counts = LaneCounts()
        for budget, in_round in self._rounds_with_budgets(lane):
            with closing(self._source_of(in_round).open(lane.split, lane.number, cursor, budget)) as reader:
                for cut in cut_shards(_checked(reader, check), self._sizes.cost, in_round.limits):
                    if receipt and not _are_those_of(receipt, cut.samples):
                        raise self._changed(lane)
                    yield ShardWork(ShardId(lane, number), cursor, cut.samples, cut.bytes)
                    receipt, cursor, number = None, cut.samples[-1].cursor, number + 1
            cursor, counts = reader.end, reader.counts
        if receipt or (inventory.end and inventory.end.shards != number):
            raise self._changed(lane)
        goes_on = self._plan.algorithm > 1 and lane.split == "train" and not counts.exhausted
        cursor = cursor if goes_on else None
        end = LaneEnd(fingerprint=self._plan.fingerprint, shards=number, counts=counts, cursor=cursor)
        self._folder.create(lane.end_path, end.to_bytes())

    def _rounds_with_budgets(self, lane: LaneId) -> list[tuple[int | None, Round]]:
        """The lane's rounds, so that it is always cut alike, each after its budget. None is the source's."""
        if lane.split != "train":
            return [(None, self._rounds[0])]
        rounds = [self._rounds[number] for number in rounds_of(self._rounds, lane.number)]
        own = self._source_budgets[lane.number]
        return [(None if (budget := r.budgets[lane.number]) == own else budget, r) for r in rounds]

    def _changed(self, lane: LaneId) -> DistcapError:
        return DistcapError(
            f"lane {lane} no longer gives the tokens that are stored in {self._folder.name}: the source, the "
            "tokenizer or a library has changed. Restore it, or choose a new output."
        )


def _are_those_of(receipt: Receipt, samples: Sequence[Sample]) -> bool:
    stored = set(receipt.ordinals) if receipt.undecoded else None
    kept = [sample for sample in samples if stored is None or sample.ordinal in stored]
    skipped = receipt.undecoded.samples if receipt.undecoded else 0
    return (
        len(samples) == len(kept) + skipped and input_digest(s.identity for s in kept) == receipt.input_digest
    )


def _checked(samples: Iterator[Sample], check: Callable[[], None]) -> Iterator[Sample]:
    for sample in samples:
        check()
        yield sample
