"""The samples that one rank of a stream takes from the job's lanes, and in what order."""

import heapq
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from operator import itemgetter

from distcap.data.stream.lanes import Lanes
from distcap.format.plan.budgets import lane_budgets, lane_loads
from distcap.format.plan.data_plan import DataPlan, LaneCounts
from distcap.format.shard.sample import Cursor, Sample
from distcap.job.schema import Job

_log = logging.getLogger(__name__)

_OPEN_LANES = 8  # Each holds a shuffle window of documents.
_EVEN_ENOUGH = 0.95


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


class RankLanes:
    """Every rank has each part of a mixture in its proportion, all along the stream."""

    def __init__(self, job: Job, plan: DataPlan, rank: int, world_size: int) -> None:
        self._job, self._plan, self._rank, self._world_size = job, plan, rank, world_size
        self._in_docs = job.data.max_docs is not None
        self._parts = plan.part_lanes or [range(len(plan.lanes))]
        self._budgets = [lane.budgets.get("train") for lane in plan.lanes]
        loads = enumerate(lane_loads(plan, self._in_docs))
        self._loads = {lane: max(1, load) for lane, load in loads if self._budgets[lane] != 0}
        self._owners: dict[int, int] = {}
        for part in self._parts:
            self._owners |= lane_owners({n: load for n, load in self._loads.items() if n in part}, world_size)
        self._counts: dict[int, LaneCounts] = {}
        self._ends: dict[int, Cursor | None] = {}

    def __iter__(self) -> Iterator[Sample]:
        mine = {n: load for n, load in self._loads.items() if self._owners.get(n, self._rank) == self._rank}
        upcoming = [lane for part in self._parts for group in self._groups(mine, part) for lane in group]
        self._lanes = Lanes(self._job, self._plan, upcoming=upcoming)
        yield from self._samples(mine)
        # A rank that has not read every lane cannot know how a stored job would make up for dry ones.
        while len(mine) == len(self._loads) and (raised := self._top_up()):
            yield from self._samples(raised)
        ends = ((self._budgets[lane] or 0, counts.budget_used) for lane, counts in self._counts.items())
        asked = self._job.data.max_docs or self._job.data.max_tokens or 0
        if len(mine) < len(self._loads):
            if any(used < budget for budget, used in ends):
                _log.warning("a lane of rank %d ran dry, so the stream falls short of its budget", self._rank)
        elif (got := sum(used for _, used in ends)) < asked:
            _log.warning("data.source gave only %s of the budget of %s", f"{got:,}", f"{asked:,}")

    def _top_up(self) -> dict[int, int]:
        """As a stored job does. Returns what each lane's budget grew by."""
        total = self._job.data.max_docs or self._job.data.max_tokens
        if total is None or None in self._budgets or not any(c.exhausted for c in self._counts.values()):
            return {}
        before = [budget or 0 for budget in self._budgets]
        after = lane_budgets(self._plan, total, self._in_docs, before, self._counts)
        self._budgets = [*after]
        return {
            lane: new - old for lane, (old, new) in enumerate(zip(before, after, strict=True)) if new > old
        }

    def _groups(self, loads: dict[int, int], part: range) -> list[Sequence[int]]:
        """The lanes that are open together. Each group spans the part."""
        lanes = [lane for lane in loads if lane in part]
        count = -(-len(lanes) // max(1, _OPEN_LANES // len(self._parts)))
        return [lanes[group::count] for group in range(count)]

    def _samples(self, loads: dict[int, int]) -> Iterator[Sample]:
        sizes = {n: load if n in self._owners else load / self._world_size for n, load in loads.items()}

        def of_part(part: range) -> Iterator[Sample]:
            for group in self._groups(loads, part):
                yield from _interleaved((self._read(lane), sizes[lane]) for lane in group)

        return _interleaved((of_part(part), sum(sizes.get(n, 0) for n in part)) for part in self._parts)

    def _read(self, lane: int) -> Iterator[Sample]:
        is_raised = self._budgets[lane] != self._plan.lanes[lane].budgets.get("train")
        limit = self._budgets[lane] if is_raised else None
        with closing(self._lanes.open("train", lane, self._ends.get(lane), limit)) as reader:
            for turn, sample in enumerate(reader, lane):
                if lane in self._owners or turn % self._world_size == self._rank:
                    yield sample
        self._counts[lane], self._ends[lane] = reader.counts, reader.end
