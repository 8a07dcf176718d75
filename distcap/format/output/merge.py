"""Merges the lanes into the manifest. Any process may do it, at any time, and all get the same result."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median, stdev

from distcap.errors import DistcapError
from distcap.format.names import DATASETS_PATH, MANIFEST_PATH, RECEIPTS, SHARDS, LaneId
from distcap.format.output.datasets_config import datasets_config
from distcap.format.output.growth import is_superseded, open_make_up_round
from distcap.format.output.inventory import list_lane_records, list_tars, list_tars_of, take_inventory
from distcap.format.output.losses import lost_among
from distcap.format.output.manifest import LatentCounts, Manifest, find_manifest
from distcap.format.output.summary import (
    LaneSummary,
    SummarisedLane,
    read_summary,
    summarise_lane,
    write_summary,
)
from distcap.format.output.totals import parts_of, shortfall_of, totals_of
from distcap.format.plan.job_plan import Plan, read_plan
from distcap.format.records import DamageError, Split, damaged
from distcap.format.shard.statistics import (
    STATISTICS_PATH,
    Statistics,
    all_rows,
    combined,
    statistics_archive,
)
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder

_LARGEST_EXPONENT = 700

_log = logging.getLogger(__name__)


def manifest_of(folder: Folder, plan: Plan) -> Manifest | None:
    """One of another round, or one copied in from another output, does not make this job complete."""
    manifest = find_manifest(folder)
    if manifest is None or manifest.fingerprint == plan.latest_fingerprint:
        return manifest
    if is_outgrown(manifest, plan) or is_superseded(folder, plan):
        return None
    raise damaged(folder, MANIFEST_PATH, "was written by another job than the folder's plan")


def is_outgrown(manifest: Manifest, plan: Plan) -> bool:
    return manifest.fingerprint in {each.fingerprint for each in plan.rounds} - {plan.latest_fingerprint}


def merge(folder: Folder, plan: Plan, lanes: Sequence[LaneId] | None = None) -> Manifest | None:
    """Summarise those of `lanes` (default: all) that are complete, and write the manifest if all are.

    If the lanes leave the budget short and some have more, it opens a round that makes up for it instead.
    """
    try:
        manifest = None if is_superseded(folder, plan) else _merge(folder, plan, lanes)
    except DamageError:
        if is_superseded(folder, plan):
            return None  # The next round's shards lie past the ends of this one's lanes.
        raise
    if manifest is None or not is_superseded(folder, plan):
        return manifest
    # The budget was raised meanwhile, and our records may even have replaced those of the larger job.
    folder.remove(MANIFEST_PATH)
    merge(folder, read_plan(folder))
    return None


def _merge(folder: Folder, plan: Plan, lanes: Sequence[LaneId] | None) -> Manifest | None:
    if manifest := manifest_of(folder, plan):
        return None if lost_among(folder, manifest.shards) else manifest
    records = list_lane_records(folder)
    ended = [lane for lane in (plan.lanes if lanes is None else lanes) if lane.end_path in records]
    ready = [lane for lane in ended if lane.summary_path not in records]
    for lane, tars in list_tars_of(folder, ready).items():
        inventory = take_inventory(folder, lane, tars)
        if inventory.complete:
            write_summary(plan, inventory)
    # Listed again after our own writes: of two ranks that finish together, the later one sees both.
    records = list_lane_records(folder)
    if any(lane.summary_path not in records for lane in plan.lanes):
        return None
    if open_make_up_round(folder, plan):
        return None
    try:
        summaries = map_ahead(partial(read_summary, folder, plan), plan.lanes, folder.requests_at_once)
        manifest, statistics = assemble(plan, summaries)
    except DamageError:
        if records <= list_lane_records(folder):
            raise
        return None  # Another rank has just reopened a lane, and will merge.
    if not manifest.shards:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in manifest.dropped.items() if count)
        raise DistcapError(
            f"the job yields no sequence (dropped: {dropped or 'none'}). Check data and tokens."
        )
    if lost_among(folder, manifest.shards) or is_superseded(folder, plan):
        return None
    clear_leftovers(folder)  # Before the manifest, since a rerun stops at that.
    folder.ensure(STATISTICS_PATH, statistics_archive(statistics))
    folder.ensure(DATASETS_PATH, datasets_config(manifest))
    write = folder.create if len(plan.rounds) == 1 else folder.ensure
    write(MANIFEST_PATH, manifest.to_bytes(indent=1))
    return manifest


def clear_leftovers(folder: Folder) -> int:
    """Many bucket policies do not allow listing uploads, and the output is valid without it."""
    try:
        return folder.clear_staging((SHARDS, RECEIPTS))
    except DistcapError as error:
        _log.warning("could not look for uploads that killed ranks left behind: %s", error)
        return 0


def assemble_so_far(folder: Folder, plan: Plan) -> tuple[Manifest, dict[Split, Statistics]]:
    """What the manifest would be if the job ended with the shards that are finished now. Writes nothing."""
    records, tars = list_lane_records(folder), list_tars(folder)

    def summarise(lane: LaneId) -> SummarisedLane:
        if lane.summary_path in records:
            return read_summary(folder, plan, lane)
        return summarise_lane(plan, take_inventory(folder, lane, tars[lane]))

    manifest, statistics = assemble(plan, map(summarise, plan.lanes))
    # Budgets and source bytes are accounted for only at a lane's end.
    return manifest.model_copy(update={"shortfall": {}, "measures": {}}), statistics


def assemble(plan: Plan, summarised: Iterable[SummarisedLane]) -> tuple[Manifest, dict[Split, Statistics]]:
    by_lane: dict[Split, dict[int, LaneSummary]] = {split: {} for split in plan.splits}
    statistics: dict[Split, Statistics] = {split: {} for split in plan.splits}
    dropped: Counter[str] = Counter(empty=0)
    for lane, summary, part in summarised:
        by_lane[lane.split][lane.number] = summary
        statistics[lane.split] = combined([statistics[lane.split], part])
        dropped.update(summary.counts.dropped)
    summaries = {split: list(lanes.values()) for split, lanes in by_lane.items()}
    everything = [summary for lanes in summaries.values() for summary in lanes]
    shortfalls = {split: shortfall_of(plan, split, lanes) for split, lanes in by_lane.items()}
    manifest = Manifest(
        format=plan.format,
        fingerprint=plan.latest_fingerprint,
        job=plan.job,
        model=plan.model,
        tokens=plan.data.tokens if plan.data else None,
        positions=plan.positions,
        pool=plan.pool,
        mask=plan.mask,
        hooks=plan.hooks,
        totals={split: totals_of(plan, lanes) for split, lanes in summaries.items()},
        parts=parts_of(plan, by_lane),
        dropped=dict(sorted(dropped.items())),
        truncated=sum(summary.counts.truncated for summary in everything),
        shortfall={split: shortfall for split, shortfall in shortfalls.items() if shortfall},
        measures={
            split: _loss_measures(plan, lanes, statistics[split]) | _gzip_measures(lanes)
            for split, lanes in summaries.items()
        },
        latents={
            split: counts for split in plan.splits if (counts := _latent_counts(plan, statistics[split]))
        },
        shards=[entry for summary in everything for entry in summary.shards],
    )
    return manifest, statistics


def _latent_counts(plan: Plan, statistics: Statistics) -> dict[str, LatentCounts]:
    counts = {}
    for name, hook in plan.hooks.items():
        if hook.sae and (every := all_rows(statistics, name)):
            content = statistics.get((name, "content"), every)
            counts[name] = LatentCounts(
                l0=(int(content.positive.sum()) + content.unstored_latents) / content.count,
                dead=int((content.positive == 0).sum()),
                rows_over_k=every.rows_over_k,
            )
    return counts


def _gzip_measures(lanes: Sequence[LaneSummary]) -> dict[str, float]:
    ratios = [ratio for lane in lanes for ratio in lane.gzip_ratios]
    if not ratios:
        return {}
    spread = {"gzip_ratio_std": stdev(ratios)} if len(ratios) > 1 else {}
    return {"gzip_ratio_median": median(ratios)} | spread


def _loss_measures(plan: Plan, lanes: Sequence[LaneSummary], statistics: Statistics) -> dict[str, float]:
    measures: dict[str, float] = {}
    losses = {name: plan.selections.of(name) for name, hook in plan.hooks.items() if hook.is_loss}
    # Measures are compared with each other, so all are over the same tokens. Maxima have no mean loss.
    rows = next(
        (rows for rows in (losses.get("loss"), *losses.values()) if rows and rows.pool != "max"), None
    )
    for name, hook in plan.hooks.items():
        moments = all_rows(statistics, name) if rows and losses.get(name) == rows else None
        unscored = sum((lane.own_first_rows or {}).get(name, lane.first_rows) for lane in lanes)
        if moments is None or hook.store == "sign" or moments.count == unscored:
            continue
        nats = float(moments.mean[0]) * moments.count
        mean = measures[f"mean_{hook.site}"] = nats / (moments.count - unscored)
        if hook.site == "loss":
            measures["perplexity"] = math.exp(min(mean, _LARGEST_EXPONENT))
            source_bytes = sum(lane.counts.source_bytes for lane in lanes)
            if source_bytes and losses[name].covers_the_text and not losses[name].pool:
                bits = nats / math.log(2) + sum(lane.counts.lost_bits for lane in lanes)
                measures["bits_per_byte"] = bits / source_bytes
    if "mean_loss" in measures and "mean_base_loss" in measures:
        measures["cross_entropy_increase"] = measures["mean_loss"] - measures["mean_base_loss"]
        # Where zeros do no harm, there is nothing to recover.
        if (harm := measures.get("mean_ablated_loss", -math.inf) - measures["mean_base_loss"]) > 0:
            measures["loss_recovered"] = 1 - measures["cross_entropy_increase"] / harm
    return measures
