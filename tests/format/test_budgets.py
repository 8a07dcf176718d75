"""Budgets, divided among lanes and parts."""

from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from distcap.format.plan.budgets import lane_budgets, part_budgets
from distcap.format.plan.data_plan import DataPlan, Lane, LaneCounts, SourceSize

LANES = st.lists(
    st.tuples(st.integers(1, 10**6), st.integers(0, 3), st.integers(0, 300)), min_size=1, max_size=12
)


def plan_of(lanes, expected=1000, depth=0):
    lanes = [Lane(size=size, wave=wave) for size, wave, _ in lanes]
    return DataPlan(lanes=lanes, whole=SourceSize(docs=expected), wave_depth=depth, tokens=None, volumes={})


def taken(plan, lengths, *totals):
    """What lanes of these lengths give, when each total in turn is run until no lane owes anything."""
    budgets, ends = [0] * len(lengths), {}
    for total in totals:
        while budgets != (budgets := lane_budgets(plan, total, True, budgets, ends)):
            ends = {
                lane: LaneCounts(budget_used=min(budget, length), exhausted=budget > length)
                for lane, (budget, length) in enumerate(zip(budgets, lengths, strict=True))
            }
    return list(map(min, budgets, lengths))


@given(
    LANES,
    st.integers(0, 10**5),
    st.integers(0, 10**6),
    st.lists(st.integers(1, 2000), min_size=2, max_size=4),
)
def test_budgets_are_exact_and_nested_however_wrong_the_estimate(lanes, expected, depth, totals):
    plan, lengths, totals = plan_of(lanes, expected, depth), [length for *_, length in lanes], sorted(totals)
    small, large = taken(plan, lengths, totals[0]), taken(plan, lengths, totals[-1])
    assert sum(large) == min(totals[-1], sum(lengths))
    assert all(few <= many for few, many in zip(small, large, strict=True))
    assert taken(plan, lengths, *totals) == large


def test_a_small_budget_stays_in_the_first_wave_and_a_large_one_follows_the_sizes():
    plan = plan_of([(1, 0, 0), (3, 0, 0), (4, 1, 0)], expected=8000, depth=100_000)
    assert lane_budgets(plan, 40, True) == [10, 30, 0]
    assert lane_budgets(plan, 500, True) == [100, 300, 100]
    assert lane_budgets(plan, 4000, True) == [500, 1500, 2000]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 10**9))
def test_parts_are_in_proportion_at_every_budget(weights, total):
    parts, more = part_budgets(weights, total, 1), part_budgets(weights, total + 1, 1)
    assert sum(parts) == total
    for part, larger, weight in zip(parts, more, weights, strict=True):
        assert part <= larger
        assert abs(part - Fraction(total * weight, sum(weights))) < (1 if len(weights) < 4 else 2)
    assert part_budgets(weights, total * sum(weights), 1) == [total * weight for weight in weights]
