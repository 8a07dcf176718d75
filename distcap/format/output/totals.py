"""Adds up lanes' summaries: what a split or a part of a mixture holds, and what it lacks of its budget."""

from collections.abc import Mapping, Sequence

from distcap.format.output.manifest import PartTotals, Shortfall, Totals
from distcap.format.output.summary import LaneSummary
from distcap.format.plan.budgets import part_shares
from distcap.format.plan.job_plan import Plan
from distcap.format.records import Split


def totals_of(plan: Plan, lanes: Sequence[LaneSummary]) -> Totals:
    shards = [entry for lane in lanes for entry in lane.shards]
    return Totals(
        docs=sum(lane.counts.docs for lane in lanes),
        sequences=sum(entry.sequences for entry in shards),
        tokens=sum(entry.tokens for entry in shards),
        rows={hook: sum(entry.rows_of(hook) for entry in shards) for hook in plan.hooks},
        bytes=sum(entry.bytes for entry in shards),
        source_bytes=sum(lane.counts.source_bytes for lane in lanes),
    )


def parts_of(plan: Plan, splits: Mapping[Split, Mapping[int, LaneSummary]]) -> dict[str, PartTotals]:
    if plan.data is None:
        return {}
    return {
        part.name: PartTotals(
            weight=part.weight,
            mode=part.data.tokens.mode if part.data.tokens else None,
            totals={split: totals_of(plan, _among(lanes, numbers)) for split, lanes in splits.items()},
        )
        for part, numbers in zip(plan.data.parts, plan.data.part_lanes, strict=True)
    }


def shortfall_of(plan: Plan, split: Split, lanes: Mapping[int, LaneSummary]) -> Shortfall | None:
    keys = plan.job.get("data", {})
    in_docs = split == "train" and bool(keys.get("max_docs"))
    asked = keys.get(
        "validation_tokens" if split == "validation" else "max_docs" if in_docs else "max_tokens"
    )
    if not asked or (data := plan.data) is None:
        return None
    shares = part_shares(data, asked, in_docs)
    lacks, exhausted = [], True
    for numbers, share in zip(data.part_lanes or [range(plan.lane_count)], shares, strict=True):
        counts = [lane.counts for lane in _among(lanes, numbers)]
        lacks.append(max(0, share - sum(each.budget_used for each in counts)))
        exhausted &= not lacks[-1] or sum(each.exhausted for each in counts) == len(numbers)
    if not any(lacks):
        return None
    return Shortfall(
        unit="docs" if in_docs else "tokens",
        asked=asked,
        got=asked - sum(lacks),
        source_exhausted=exhausted,
        parts=[part.name for part, lack in zip(data.parts, lacks, strict=False) if lack],
    )


def _among(lanes: Mapping[int, LaneSummary], numbers: range) -> list[LaneSummary]:
    return [lanes[number] for number in numbers if number in lanes]
