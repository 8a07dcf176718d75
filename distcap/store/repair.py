"""Sets damaged files aside, so that running the job again heals the output. Not safe beside live ranks."""

import time
from collections.abc import Sequence

from distcap.store.folders.base import Folder
from distcap.store.merge import clear_leftovers
from distcap.store.names import DAMAGED, MANIFEST_PATH, SHARDS, parse_shard_name
from distcap.store.plan import Plan
from distcap.store.statistics import STATISTICS_PATH
from distcap.store.verify import Problem


def repair_output(folder: Folder, plan: Plan, problems: Sequence[Problem]) -> int:
    """Returns how many stale temporary files and uploads were cleared.

    Promises are withdrawn before what they promise, so that a repair which is cut off can be repeated.
    """
    paths = sorted({problem.path for problem in problems})
    shards = [shard for path in paths if (shard := parse_shard_name(path.removeprefix(f"{SHARDS}/")))]
    if paths:
        folder.remove(MANIFEST_PATH)
        folder.remove(STATISTICS_PATH)
    touched = {shard.lane for shard in shards}
    for lane in plan.lanes:
        if lane in touched or {MANIFEST_PATH, lane.summary_path, lane.end_path}.intersection(paths):
            folder.remove(lane.summary_path)
            folder.remove(lane.statistics_path)
    aside = f"{DAMAGED}/{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}"
    for path in paths:
        if folder.exists(path):
            folder.move(path, f"{aside}/{path}")
    for shard in shards:
        # A damaged receipt would otherwise keep its name, and block the one that the rerun writes.
        for name in folder.entries(shard.lane.receipts, f"{shard.number:06d}."):
            folder.move(f"{shard.lane.receipts}/{name}", f"{aside}/{shard.lane.receipts}/{name}")
    return clear_leftovers(folder)
