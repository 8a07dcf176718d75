"""Summarises a lane's receipts, so that the final merge reads one record for each lane."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from distcap.format.names import LaneId, ShardId
from distcap.format.output.inventory import LaneInventory
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.plan.job_plan import Plan
from distcap.format.records import Natural, VersionedRecord, damaged, read_record, when_set
from distcap.format.shard.receipt import Receipt, ShardEntry, Undecoded
from distcap.format.shard.statistics import Statistics, combined, pack_statistics, read_statistics
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder


class LaneSummary(VersionedRecord):
    fingerprint: str
    counts: LaneCounts
    shards: list[ShardEntry]
    first_rows: Natural
    gzip_ratios: list[float]
    own_first_rows: dict[str, Natural] | None = when_set()


class SummarisedLane(NamedTuple):
    lane: LaneId
    summary: LaneSummary
    statistics: Statistics


def summarise_lane(plan: Plan, inventory: LaneInventory) -> SummarisedLane:
    """Of the shards that are finished so far."""
    folder, lane = inventory.folder, inventory.lane
    shards: list[ShardEntry] = []
    gzip_ratios: list[float] = []
    first_rows, own_first_rows = 0, Counter[str]()
    counts = inventory.end.counts if inventory.end else LaneCounts()

    def read(number: int) -> tuple[Receipt, Statistics]:
        receipt, shard = inventory.receipt(number), ShardId(lane, number)
        require_same_job(folder, plan, shard.path, receipt.fingerprint)
        path = shard.statistics_path(receipt.shard.xxh3_128)
        return receipt, read_statistics(folder, path) if plan.hooks else {}

    def parts() -> Iterator[Statistics]:
        nonlocal first_rows, counts
        for receipt, statistics in map_ahead(read, inventory.finished, folder.requests_at_once):
            shards.append(receipt.shard)
            gzip_ratios.extend(receipt.gzip_ratios)
            first_rows += receipt.first_rows
            own_first_rows.update(receipt.own_first_rows or {})
            counts = _without(counts, receipt.undecoded) if receipt.undecoded else counts
            yield statistics

    statistics = combined(parts())
    summary = LaneSummary(
        fingerprint=plan.fingerprint,
        counts=counts,
        shards=shards,
        first_rows=first_rows,
        gzip_ratios=gzip_ratios,
        own_first_rows=dict(own_first_rows) or None,
    )
    return SummarisedLane(lane, summary, statistics)


def _without(counts: LaneCounts, undecoded: Undecoded) -> LaneCounts:
    """They keep their part of the budget, which other ranks have counted on."""
    return counts.model_copy(
        update={
            "docs": max(0, counts.docs - undecoded.docs),
            "source_bytes": max(0, counts.source_bytes - undecoded.source_bytes),
            "dropped": counts.dropped | {"malformed": counts.dropped.get("malformed", 0) + undecoded.samples},
        }
    )


def write_summary(plan: Plan, inventory: LaneInventory) -> None:
    folder, lane, end = inventory.folder, inventory.lane, inventory.end
    assert end is not None and inventory.complete
    require_same_job(folder, plan, lane.end_path, end.fingerprint)
    if len(inventory.tars) > end.shards:
        raise damaged(folder, ShardId(lane, max(inventory.tars)).path, "lies past the end of its lane")
    summarised = summarise_lane(plan, inventory)
    if plan.hooks:
        folder.ensure(lane.statistics_path, pack_statistics(summarised.statistics))
    folder.create(lane.summary_path, summarised.summary.to_bytes())


def read_summary(folder: Folder, plan: Plan, lane: LaneId) -> SummarisedLane:
    summary = read_record(LaneSummary, folder, lane.summary_path)
    require_same_job(folder, plan, lane.summary_path, summary.fingerprint)
    return SummarisedLane(lane, summary, read_statistics(folder, lane.statistics_path) if plan.hooks else {})


def require_same_job(folder: Folder, plan: Plan, path: str, fingerprint: str) -> None:
    if fingerprint != plan.fingerprint:
        raise damaged(folder, path, "was written by another job than the folder's plan")
