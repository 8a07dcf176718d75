"""Divides a budget among lanes, so that a larger budget gives no lane less.

A plan puts the sequences of all its lanes in one order, and a sample is the shortest start of that order that
meets the budget. Only reading a lane tells whether it runs dry, and where its sequences end. So each round
goes as far as cannot be too far, and raising a budget and making up are the same step.
"""

from collections.abc import Callable, Mapping, Sequence

from distcap.format.plan.data_plan import DataPlan, LaneCounts

_WHOLE = 10**15  # Fractions are in integers, so that every machine rounds alike.
_MOST_LOAD = 2**61
_STEP_BITS = 5

_Order = Callable[[int], list[int]]
"""Every lane's amount at a time. None ever falls."""


def unit_of(plan: DataPlan, in_docs: bool) -> int:
    """Budgets are handed out a document or a full sequence at a time."""
    if plan.media and not in_docs:
        return plan.media.length
    return 1 if in_docs or plan.tokens is None else plan.tokens.length


def overrun_of(plan: DataPlan, in_docs: bool) -> int:
    """How far a lane can pass a budget of whole units, since it ends with the sequence that reaches it."""
    if plan.media and plan.media.rate:
        return unit_of(plan, in_docs) - 1
    return 0 if plan.tokens is None or plan.tokens.mode == "pack" else unit_of(plan, in_docs) - 1


def lane_budgets(
    plan: DataPlan,
    total: int,
    in_docs: bool,
    earlier: Sequence[int] | None = None,
    ends: Mapping[int, LaneCounts] | None = None,
    *,
    at_once: bool = False,
) -> list[int]:
    """`earlier` are budgets that lanes keep at least, and `ends` what some lanes came to under those.

    `at_once` is for a caller that can have no further round: it risks too much, and not too little.
    """
    earlier, ends = earlier or [0] * len(plan.lanes), ends or {}
    if plan.parts:
        shares, budgets = part_shares(plan, total, in_docs), []
        for part, lanes, share in zip(plan.parts, plan.part_lanes, shares, strict=True):
            own = {lane - lanes.start: counts for lane, counts in ends.items() if lane in lanes}
            least = earlier[lanes.start : lanes.stop]
            budgets += lane_budgets(part.data, share, in_docs, least, own, at_once=at_once)
        return budgets
    if sum(counts.exhausted for counts in ends.values()) == len(plan.lanes):
        return list(earlier)

    def is_known(lane: int, budget: int) -> bool:
        """Whether the lane gives under this budget what it has given."""
        return (ends[lane].exhausted or budget <= ends[lane].budget_used) if lane in ends else not budget

    def settled(overrun: int) -> list[int]:
        def most(lane: int, budget: int) -> int:
            if not is_known(lane, budget):
                return budget + overrun
            return ends[lane].budget_used if lane in ends else 0

        found = _first(total, _order(plan, in_docs, earlier), most)
        return [earlier[lane] if is_known(lane, budget) else budget for lane, budget in enumerate(found)]

    budgets, overrun = settled(0), overrun_of(plan, in_docs)
    doubtful = sum(not is_known(lane, budget) for lane, budget in enumerate(budgets))
    return settled(overrun) if overrun and doubtful > 1 and not at_once else budgets


def _order(plan: DataPlan, in_docs: bool, earlier: Sequence[int]) -> _Order:
    """Each wave of lanes in turn goes to the wave's depth. Then all go on together."""
    unit, is_uneven = unit_of(plan, in_docs), overrun_of(plan, in_docs) > 0
    sizes, expected = lane_sizes(plan), max(1, plan.whole.docs if in_docs else plan.whole.tokens)
    depth, divisor = plan.wave_depth * _WHOLE // 10**6, _WHOLE * sum(sizes) * unit
    all_open = depth * (1 + max(lane.wave for lane in plan.lanes))

    def amounts(time: int) -> list[int]:
        found = []
        for lane, size, least in zip(plan.lanes, sizes, earlier, strict=True):
            fraction = min(max(0, time - lane.wave * depth), depth) + max(0, time - all_open)
            units = _rounded(fraction * expected * size, divisor)
            # Steps of up to a sixteenth of a lane's part let a few lanes give what a round held back for all.
            shift = max(0, units.bit_length() - _STEP_BITS) if is_uneven else 0
            found.append(max(least, unit * (units >> shift << shift)))
        return found

    return amounts


def part_shares(plan: DataPlan, total: int, in_docs: bool) -> list[int]:
    """Each part's budget. A single source counts as one part."""
    return part_budgets([part.weight for part in plan.parts] or [1], total, unit_of(plan, in_docs))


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


def _first(
    total: int, order: _Order, most: Callable[[int, int], int] = lambda index, amount: amount
) -> list[int]:
    """The amounts at the moment when the most that they can come to is the total. A tie goes to the first."""

    def reach(time: int) -> list[int]:
        return [most(index, amount) for index, amount in enumerate(order(time))]

    early, late = 0, 1
    while sum(reach(late)) < total:
        early, late = late, late * 1024
    while late - early > 1:
        middle = (early + late) // 2
        early, late = (middle, late) if sum(reach(middle)) < total else (early, middle)
    taken, reached = order(early), reach(early)
    owed = total - sum(reached)
    for index, amount in enumerate(order(late)):
        if owed > 0:
            # The last to move needs no reserve: its final sequence is then the one that meets the total.
            taken[index] = max(taken[index], min(amount, reached[index] + owed))
            owed -= most(index, taken[index]) - reached[index]
    return taken
