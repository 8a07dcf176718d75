"""Divides a budget among lanes, so that a larger budget gives no lane less.

A plan puts the sequences of all its lanes in one order, and a budget is the start of that order, less what
lanes turn out not to have. So raising a budget and making up for a dry lane are the same step.
"""

from collections.abc import Callable, Mapping, Sequence

from distcap.format.plan.data_plan import DataPlan, LaneCounts

_WHOLE = 10**15  # Fractions are in integers, so that every machine rounds alike.
_MOST_LOAD = 2**61


def unit_of(plan: DataPlan, in_docs: bool) -> int:
    """Budgets are handed out a document or a full sequence at a time."""
    return 1 if in_docs or plan.tokens is None else plan.tokens.length


def lane_budgets(
    plan: DataPlan,
    total: int,
    in_docs: bool,
    earlier: Sequence[int] | None = None,
    ends: Mapping[int, LaneCounts] | None = None,
) -> list[int]:
    """`earlier` are budgets that lanes keep at least, and `ends` what some lanes came to under those."""
    earlier, ends = earlier or [0] * len(plan.lanes), ends or {}
    unit = unit_of(plan, in_docs)
    if plan.parts:
        shares, budgets = part_budgets([part.weight for part in plan.parts], total, unit), []
        for part, lanes, share in zip(plan.parts, plan.part_lanes, shares, strict=True):
            own = {lane - lanes.start: counts for lane, counts in ends.items() if lane in lanes}
            budgets += lane_budgets(part.data, share, in_docs, earlier[lanes.start : lanes.stop], own)
        return budgets
    dry = {lane: counts.budget_used for lane, counts in ends.items() if counts.exhausted}
    if len(dry) == len(plan.lanes):
        return list(earlier)
    sizes, expected = lane_sizes(plan), max(1, plan.whole.docs if in_docs else plan.whole.tokens)
    depth, divisor = plan.wave_depth * _WHOLE // 10**6, _WHOLE * sum(sizes) * unit
    all_open = depth * (1 + max(lane.wave for lane in plan.lanes))

    def amounts(time: int) -> list[int]:
        """Each wave of lanes in turn goes to the wave's depth. Then all go on together."""
        found = []
        for number, (lane, size, least) in enumerate(zip(plan.lanes, sizes, earlier, strict=True)):
            fraction = min(max(0, time - lane.wave * depth), depth) + max(0, time - all_open)
            amount = max(least, unit * _rounded(fraction * expected * size, divisor))
            found.append(min(amount, dry.get(number, amount)))
        return found

    return [earlier[lane] if lane in dry else amount for lane, amount in enumerate(_first(total, amounts))]


def part_budgets(weights: Sequence[float], total: int, unit: int) -> list[int]:
    """Webster's method, which is exact wherever the weights divide the total."""
    scaled = [max(1, round(weight / max(weights) * 10**12)) for weight in weights]
    return _first(total, lambda time: [unit * _rounded(time * weight, 10**13) for weight in scaled])


def lane_sizes(plan: DataPlan) -> list[int]:
    """Relative to each other. The first release sized a replayed output's lanes only by their budgets."""
    return [
        max(1, lane.size or sum(piece.size for piece in lane.pieces) or lane.budgets.get("train", 0))
        for lane in plan.lanes
    ]


def lane_loads(plan: DataPlan, in_docs: bool) -> list[int]:
    """About how many tokens each lane gives under its budgets."""
    if plan.parts:
        return [load for part in plan.part_plans for load in lane_loads(part, in_docs)]
    sizes, tokens = lane_sizes(plan), max(1, plan.whole.tokens)
    total, loads = sum(sizes), []
    for lane, size in zip(plan.lanes, sizes, strict=True):
        if (budget := lane.budgets.get("train")) is None:
            loads.append(-(-tokens * size // total) if plan.whole.tokens else size)
        else:
            train = -(-budget * tokens // max(1, plan.whole.docs)) if in_docs else budget
            loads.append(min(train + lane.budgets.get("validation", 0), _MOST_LOAD))
    return loads


def _rounded(dividend: int, divisor: int) -> int:
    return (2 * dividend + divisor) // (2 * divisor)


def _first(total: int, amounts: Callable[[int], list[int]]) -> list[int]:
    """Amounts that grow with time, at the moment when they add up to the total. A tie goes to the first."""
    early, late = 0, 1
    while sum(amounts(late)) < total:
        early, late = late, late * 1024
    while late - early > 1:
        middle = (early + late) // 2
        early, late = (middle, late) if sum(amounts(middle)) < total else (early, middle)
    taken = amounts(early)
    owed = max(0, total - sum(taken))
    for index, amount in enumerate(amounts(late)):
        step = min(owed, amount - taken[index])
        taken[index], owed = taken[index] + step, owed - step
    return taken
