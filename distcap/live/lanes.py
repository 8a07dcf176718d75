"""The samples that one rank of a stream takes from the job's lanes, and in what order.

A stored job makes up for a dry lane from the others, which takes the counts of all of them. Only a rank that
has met a dry lane reads the other ranks' lanes to learn those. Each such rank then knows who else fell short,
and by how much, so they divide the extra samples with no message, and a rank that lacks nothing does nothing.
"""

import collections
import heapq
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from operator import itemgetter

from distcap.data.stream.lanes import Lanes
from distcap.data.stream.media import Place
from distcap.format.plan.budgets import lane_budgets, lane_loads, part_shares
from distcap.format.plan.data_plan import DataPlan, LaneCounts
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job

_log = logging.getLogger(__name__)

_OPEN_LANES = 8  # Each holds a shuffle window of documents.
_EVEN_ENOUGH = 0.95
_SLOW_TO_COUNT = 10_000_000  # Tokens.


def lane_owners(loads: dict[int, int], world_size: int) -> dict[int, int]:
    """Each rank gets one of every so many lanes of about equal load. All take turns at the other lanes."""
    order, owners = sorted(loads, key=lambda lane: -loads[lane]), dict[int, int]()
    while len(lanes := order[:world_size]) == world_size:
        is_even = loads[lanes[-1]] >= _EVEN_ENOUGH * loads[lanes[0]]
        owners |= {lane: rank for rank, lane in enumerate(lanes) if is_even}
        del order[: world_size if is_even else 1]
    return owners


def _interleaved(streams: Iterable[tuple[Iterator[Sample], float]]) -> Iterator[Sample]:
    """Each with about how many tokens it has, so that all end together."""

    def placed(samples: Iterator[Sample], size: float) -> Iterator[tuple[float, Sample]]:
        tokens = 0
        for sample in samples:
            tokens += sample.length
            yield tokens / size, sample

    return map(itemgetter(1), heapq.merge(*itertools.starmap(placed, streams), key=itemgetter(0)))


def rank_samples(
    job: Job, plan: DataPlan, rank: int, world_size: int, place: Place | None = None
) -> Iterator[Sample]:
    """Every rank has each part of a mixture in its proportion, all along the stream."""
    numbers = range(len(plan.parts) or 1)
    parts = [_PartReader(job, plan, number, rank, world_size, place) for number in numbers]
    return _interleaved((part.samples(), sum(part.own_loads.values())) for part in parts)


class _PartReader:
    """One rank's view of a source, or of one part of a mixture, which no other part makes up for."""

    def __init__(
        self, job: Job, plan: DataPlan, number: int, rank: int, world_size: int, place: Place | None
    ) -> None:
        self._job, self._plan, self._number, self._place = job, plan, number, place
        self._rank, self._world_size = rank, world_size
        self._in_docs = job.data.max_docs is not None
        self._total = job.data.budget
        self._numbers = plan.part_lanes[number] if plan.parts else range(len(plan.lanes))
        self._budgets = [lane.budgets.get("train") for lane in plan.lanes]
        loads = lane_loads(plan, self._in_docs)
        self._held_back = self._held_back_by_the_plan()
        if self._held_back and world_size > 1 and sum(loads[n] for n in self._numbers) > _SLOW_TO_COUNT:
            # Ending exactly would have every rank count every lane. Instead, each lane may pass its part.
            if rank == 0:
                _log.warning(
                    "on several ranks, this stream may pass data.max_tokens by a sequence in each of its %d "
                    "lanes. tokens.mode=pack, or data.max_docs, gives exactly the stored job's rows",
                    len(self._numbers),
                )
            earlier = [budget or 0 for budget in self._budgets]
            self._budgets = [*lane_budgets(plan, self._total or 0, self._in_docs, earlier, at_once=True)]
            self._held_back, loads = 0, lane_loads(plan.with_budgets("train", self._budgets), self._in_docs)
        self._loads = {lane: max(1, loads[lane]) for lane in self._numbers if self._budgets[lane] != 0}
        self._owners = lane_owners(self._loads, world_size)
        self.own_loads = {
            lane: load if lane in self._owners else load / world_size
            for lane, load in self._loads.items()
            if self._owners.get(lane, rank) == rank
        }
        self._counts: dict[int, LaneCounts] = {}
        self._ends: dict[int, Cursor | None] = {}

    @property
    def _share(self) -> int:
        return part_shares(self._plan, self._total or 0, self._in_docs)[self._number]

    def _held_back_by_the_plan(self) -> int:
        """Where sequences differ in length, it leaves room for each lane's last one."""
        own = self._plan.parts[self._number].data if self._plan.parts else self._plan
        budgets = [budget for lane in self._numbers if (budget := self._budgets[lane]) is not None]
        return max(0, self._share - sum(budgets)) if budgets and not own.volumes["train"].exact else 0

    def samples(self) -> Iterator[Sample]:
        yield from self._read_lanes(self.own_loads, takes_turns=True)
        if self._rank not in self._shortfalls():
            return
        self._count_other_lanes()
        shortfalls = self._shortfalls()
        given = dict.fromkeys(shortfalls, 0)
        while raised := self._top_up():
            for sample in self._read_lanes(raised):
                taker = min(given, key=lambda rank: given[rank] / shortfalls[rank])
                given[taker] += sample.length
                if taker == self._rank:
                    yield sample
        if self._rank == min(shortfalls):
            self._warn_of_a_short_source()

    def _shortfalls(self) -> dict[int, int]:
        """By rank, what the lanes that were read lack of their budgets, times the number of ranks."""
        lacking: collections.Counter[int] = collections.Counter()
        lacking.update(dict.fromkeys(range(self._world_size) if self._held_back else (), self._held_back))
        for lane, counts in self._counts.items():
            if counts.exhausted and (short := (self._budgets[lane] or 0) - counts.budget_used) > 0:
                ranks = [self._owners[lane]] if lane in self._owners else range(self._world_size)
                lacking.update(dict.fromkeys(ranks, short * self._world_size // len(ranks)))
        return dict(sorted(lacking.items()))

    def _count_other_lanes(self) -> None:
        others = {lane: load for lane, load in self._loads.items() if lane not in self._counts}
        if (tokens := sum(others.values())) > _SLOW_TO_COUNT:
            _log.warning(
                "a lane of rank %d ran dry. To make up for it, the rank first tokenises the other ranks' %s "
                "tokens. A lower budget, or a job that was tokenised beforehand, spares this pause",
                *(self._rank, f"{tokens:,}"),
            )
        collections.deque(self._read_lanes(others), maxlen=0)

    def _top_up(self) -> dict[int, int]:
        """As a stored job does. Returns what each lane's budget grew by."""
        assert self._total is not None
        before = [budget or 0 for budget in self._budgets]
        after = lane_budgets(self._plan, self._total, self._in_docs, before, self._counts)
        self._budgets = [*after]
        return {lane: after[lane] - before[lane] for lane in self._numbers if after[lane] > before[lane]}

    def _warn_of_a_short_source(self) -> None:
        parts, asked = self._plan.parts, self._share
        name = f"data.mix: {parts[self._number].name!r}" if parts else "data.source"
        if (got := sum(counts.budget_used for counts in self._counts.values())) < asked:
            _log.warning("%s gave only %s of the budget of %s", name, f"{got:,}", f"{asked:,}")

    def _read_lanes(self, sizes: Mapping[int, float], *, takes_turns: bool = False) -> Iterator[Sample]:
        """Each from where it stands. The lanes that are open together span the part."""
        if not sizes:
            return
        count = -(-len(sizes) // max(1, _OPEN_LANES // (len(self._plan.parts) or 1)))
        groups = [list(sizes)[group::count] for group in range(count)]
        upcoming = [lane for group in groups for lane in group]
        lanes = Lanes(self._job, self._plan, upcoming=upcoming, place=self._place)
        for group in groups:
            yield from _interleaved((self._read(lanes, lane, takes_turns), sizes[lane]) for lane in group)

    def _read(self, lanes: Lanes, lane: int, takes_turns: bool) -> Iterator[Sample]:
        is_raised = self._budgets[lane] != self._plan.lanes[lane].budgets.get("train")
        limit = self._budgets[lane] if is_raised else None
        with closing(lanes.open("train", lane, self._ends.get(lane), limit)) as reader:
            for turn, sample in enumerate(reader, lane):
                if not takes_turns or lane in self._owners or turn % self._world_size == self._rank:
                    yield sample
        self._counts[lane], self._ends[lane] = reader.counts, reader.end
