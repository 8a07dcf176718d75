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
    lanes, count = Lanes(job, plan), len(plan.lanes)
    private = count - count % world_size
    mine = [*range(rank, private, world_size), *range(private, count)]
    short: list[int] = []

    def placed(number: int) -> Iterator[tuple[float, Sample]]:
        """With how far along the lane each lies, so that lanes of any size end together."""
        lane, tokens = plan.lanes[number], 0
        budget = lane.budgets.get("train")
        size = budget or sum(piece.size for piece in lane.pieces) or 1
        with closing(lanes.open("train", number)) as reader:
            for turn, sample in enumerate(reader, number):
                tokens += sample.length
                if number < private or turn % world_size == rank:
                    yield tokens / size, sample
        if budget and reader.counts.budget_used < budget and not short:
            short.append(number)
            _log.warning("data.source: lane %d ends before its part of the budget is met", number)

    groups = -(-len(mine) // _OPEN_LANES)
    for group in range(groups):
        yield from map(itemgetter(1), heapq.merge(*map(placed, mine[group::groups]), key=itemgetter(0)))
