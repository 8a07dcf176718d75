"""The samples that one rank of a stream takes from the job's lanes, and in what order."""

import heapq
import logging
from collections.abc import Iterator
from contextlib import closing
from operator import itemgetter

from distcap.data.stream.lanes import Lanes
from distcap.format.plan.data_plan import DataPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job

_log = logging.getLogger(__name__)

_OPEN_LANES = 8  # Each holds a shuffle window of documents.


def samples_of_rank(job: Job, plan: DataPlan, rank: int, world_size: int) -> Iterator[Sample]:
    """Each rank has equally many lanes to itself. All read those that are left over, and take turns."""
    used = [number for number, lane in enumerate(plan.lanes) if lane.budgets.get("train") != 0]
    private = len(used) - len(used) % world_size
    mine, shared = [*used[rank:private:world_size], *used[private:]], set(used[private:])
    count = -(-len(mine) // _OPEN_LANES)
    groups = [mine[group::count] for group in range(count)]
    lanes = Lanes(job, plan, upcoming=[number for group in groups for number in group])
    short: list[int] = []

    def placed(number: int) -> Iterator[tuple[float, Sample]]:
        """With how far along the lane each lies, so that lanes of any size end together."""
        lane, tokens = plan.lanes[number], 0
        budget = lane.budgets.get("train")
        size = budget or sum(piece.size for piece in lane.pieces) or 1
        with closing(lanes.open("train", number)) as reader:
            for turn, sample in enumerate(reader, number):
                tokens += sample.length
                if number not in shared or turn % world_size == rank:
                    yield tokens / size, sample
        if budget and reader.counts.budget_used < budget and not short:
            short.append(number)
            _log.warning("data.source: lane %d ends before its part of the budget is met", number)

    for group in groups:
        yield from map(itemgetter(1), heapq.merge(*map(placed, group), key=itemgetter(0)))
