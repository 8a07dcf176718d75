"""Warns where a launch has more ranks than its plan can keep busy."""

import logging

from distcap.format.plan.job_plan import Plan
from distcap.job.quantities import counted

_log = logging.getLogger(__name__)

_CROWDED_LANE = 8
_LARGE_FILE = 64_000_000


def warn_of_too_many_shares(plan: Plan, shares: int) -> None:
    lanes = len({lane.number for lane in plan.lanes})
    if shares > max(plan.estimate.shards, 1):
        _log.warning(
            "there are %d shares for about %d shards, so some will be idle", shares, plan.estimate.shards
        )
    elif shares >= 2 * lanes and _has_large_files_as_lanes(plan):
        _log.warning(
            "there are %d ranks for %s that cannot be read from the middle, so the text is tokenised "
            "about %d times. Convert it to Parquet or uncompressed JSONL. For a local source of up to 1 "
            "GiB, a data.max_tokens above its size also spreads the work, in another order",
            shares,
            counted(lanes, "file"),
            shares // lanes,
        )
    elif shares >= _CROWDED_LANE * lanes:
        _log.warning(
            "there are %d ranks for %d lanes, and each reads a whole lane. If they wait for data, "
            "raise data.lanes, or tokenise once in a job without a model and capture from its output",
            shares,
            lanes,
        )


def _has_large_files_as_lanes(plan: Plan) -> bool:
    lanes = [lane.pieces for lane in plan.data.lanes] if plan.data else []
    are_files = all(len(pieces) == 1 and (pieces[0].start, pieces[0].end) == (0, None) for pieces in lanes)
    return are_files and any(pieces[0].size >= _LARGE_FILE for pieces in lanes)
