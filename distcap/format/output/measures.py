"""The figures that sum up a split: loss, compression, and what a splice costs."""

import math
import statistics as basic
from collections.abc import Sequence

from distcap.format.output.summary import LaneSummary
from distcap.format.plan.job_plan import Plan
from distcap.format.shard.statistics import Statistics, all_rows

_LARGEST_EXPONENT = 700


def measure(plan: Plan, lanes: Sequence[LaneSummary], statistics: Statistics) -> dict[str, float]:
    return _of_predictions(plan, lanes, statistics) | _of_gzip(
        [r for lane in lanes for r in lane.gzip_ratios]
    )


def _of_gzip(ratios: list[float]) -> dict[str, float]:
    if not ratios:
        return {}
    spread = {"gzip_ratio_std": basic.stdev(ratios)} if len(ratios) > 1 else {}
    return {"gzip_ratio_median": basic.median(ratios)} | spread


def _of_predictions(plan: Plan, lanes: Sequence[LaneSummary], statistics: Statistics) -> dict[str, float]:
    unscored = sum(lane.first_rows for lane in lanes)
    measures: dict[str, float] = {}
    for name, hook in plan.hooks.items():
        moments = all_rows(statistics, name) if hook.site in ("loss", "base_loss", "kl") else None
        if moments is None or hook.store == "sign" or moments.count == unscored:
            continue
        nats = float(moments.mean[0]) * moments.count
        mean = measures[f"mean_{hook.site}"] = nats / (moments.count - unscored)
        if hook.site == "loss":
            measures["perplexity"] = math.exp(min(mean, _LARGEST_EXPONENT))
            source_bytes = sum(lane.counts.source_bytes for lane in lanes)
            # Only these positions score every token that stands for a byte of the source.
            if source_bytes and plan.positions in ("all", "content"):
                bits = nats / math.log(2) + sum(lane.counts.lost_bits for lane in lanes)
                measures["bits_per_byte"] = bits / source_bytes
    if "mean_loss" in measures and "mean_base_loss" in measures:
        measures["cross_entropy_increase"] = measures["mean_loss"] - measures["mean_base_loss"]
    return measures
