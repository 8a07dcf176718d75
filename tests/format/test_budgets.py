"""Budgets, divided among lanes and parts."""

import bisect
import itertools
import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcap.format.plan.budgets import lane_budgets, part_budgets
from distcap.format.plan.data_plan import DataPlan, Lane, LaneCounts, SourceSize, TokenPlan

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


def uneven_plan(lanes, length, expected, depth=0):
    tokens = TokenPlan(
        tokenizer="", revision=None, vocabulary="", vocab_size=1, special_ids=[], length=length, mode="chunk"
    )
    update = {"tokens": tokens, "whole": SourceSize(tokens=expected)}
    return plan_of(lanes, depth=depth).model_copy(update=update)


def rounds_of_sequences(plan, lanes, *totals):
    """How many sequences of these lengths each lane has given after each round."""
    sums = [[0, *itertools.accumulate(lengths)] for lengths in lanes]
    budgets, ends, rounds = [0] * len(lanes), {}, []
    for total in totals:
        while budgets != (budgets := lane_budgets(plan, total, False, budgets, ends)):
            rounds.append(
                [min(bisect.bisect_left(s, b), len(s) - 1) for s, b in zip(sums, budgets, strict=True)]
            )
            ends = {
                lane: LaneCounts(budget_used=own[count], exhausted=budget > own[-1])
                for lane, (own, count, budget) in enumerate(zip(sums, rounds[-1], budgets, strict=True))
                if budget
            }
    return rounds


@given(LANES, st.integers(0, 10**5), st.integers(0, 10**6), st.randoms(use_true_random=True))
def test_uneven_sequences_end_with_the_one_that_meets_the_total(lanes, expected, depth, rng):
    plan, longest = uneven_plan(lanes, 32, expected, depth), rng.choice([2, 32])
    lengths = [[rng.randint(1, longest) for _ in range(count)] for *_, count in lanes]
    totals = sorted(rng.sample(range(1, 3000), 2))
    small, large = (rounds_of_sequences(plan, lengths, total)[-1] for total in totals)
    assert all(few <= many for few, many in zip(small, large, strict=True))
    assert rounds_of_sequences(plan, lengths, *totals)[-1] == large
    given_by = [own[:count] for own, count in zip(lengths, large, strict=True) if count]
    tokens = sum(map(sum, given_by))
    assert tokens >= min(totals[-1], sum(map(sum, lengths)))
    assert not given_by or tokens - max(own[-1] for own in given_by) < totals[-1]


@pytest.mark.parametrize(("lanes", "each", "most_rounds"), [(16, 2, 7), (16, 60, 5), (256, 600, 4)])
def test_what_a_round_holds_back_takes_few_rounds_and_few_lanes(lanes, each, most_rounds):
    rng, total = random.Random(0), lanes * each * 64 + 7
    lengths = [rng.choices(range(1, 9), k=each * 20)] * lanes
    rounds = rounds_of_sequences(uneven_plan([(1, 0, 0)] * lanes, 64, 10 * total), lengths, total)
    assert len(rounds) <= most_rounds
    assert sum(first != last for first, last in zip(rounds[0], rounds[-1], strict=True)) <= 17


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
