"""Estimates the size of a job's output from its plan and its first samples."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from distcap.format.plan.data_plan import DataPlan, Volume
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.job_plan import Estimate, ShardLimits
from distcap.format.row_selection import RowSelection
from distcap.format.shard import tar
from distcap.format.shard.sample import Sample
from distcap.format.shard.writer import sample_json
from distcap.runtime.plan.cuts import SampleSizes

_STATISTICS_BYTES_A_CHANNEL = 2 * (3 * 8 + 2 * 4)
_RECEIPT_BYTES = 1000
_INDEX_BYTES_A_MEMBER = 16


def estimate_job(
    data: DataPlan,
    hooks: Mapping[str, HookRecord],
    rows: RowSelection,
    limits: ShardLimits,
    first: Sequence[Sample],
    weight_bytes: int,
) -> Estimate:
    sizes = SampleSizes(hooks, rows)
    token_bytes = 0 if first[0].tokens is None else 4
    row_bytes = sum(hook.row_bytes for hook in hooks.values() if hook.rows is None)
    row_bytes += 0 if first[0].positions is None else 4

    # Headers, padding, and the hooks whose rows do not grow with the input.
    overhead = fmean(
        sizes.of(s) - token_bytes * s.length - row_bytes * rows.count(s) - len(sample_json(s)) for s in first
    )

    def bytes_of(volume: Volume) -> float:
        return (
            overhead * volume.sequences
            + token_bytes * volume.tokens
            + row_bytes * volume.rows
            + volume.json_bytes
        )

    def shards_of(volume: Volume) -> int:
        if not volume.sequences:
            return 0
        fit = min(limits.bytes / bytes_of(volume), limits.tokens / max(volume.tokens, 1)) * volume.sequences
        per_shard = max(1, min(int(fit), limits.sequences))
        lanes = min(len(data.lanes), volume.sequences)
        return lanes * math.ceil(volume.sequences / lanes / per_shard)

    volumes = data.volumes.values()
    sequences, shards = sum(volume.sequences for volume in volumes), sum(map(shards_of, volumes))
    channels = sum(hook.width for hook in hooks.values() if hook.site != "logits")
    members = 2 + sum(len(hook.members) for hook in hooks.values())
    return Estimate(
        sequences=sequences,
        tokens=sum(volume.tokens for volume in volumes),
        shards=shards,
        bytes=round(sum(map(bytes_of, volumes))) + shards * len(tar.END_OF_ARCHIVE),
        record_bytes=(shards + len(data.lanes)) * (_RECEIPT_BYTES + channels * _STATISTICS_BYTES_A_CHANNEL)
        + sequences * members * _INDEX_BYTES_A_MEMBER,
        weight_bytes=weight_bytes,
        exact=all(volume.exact for volume in volumes),
    )
