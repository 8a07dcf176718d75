import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distcap.format.names import LaneId, ShardId
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.job_plan import ShardLimits
from distcap.format.plan.selections import Selections
from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Sample
from distcap.runtime.plan.cuts import SampleSizes, cut_shards, shard_limits
from distcap.runtime.plan.slices import Slices

counts = st.integers(1, 1100)


def shard(lane, number):
    return ShardId(LaneId("train", lane), number)


def share_of(shard, lanes, shares):
    return Slices([1] * lanes, shares).share_of(shard)


def lanes_of(share, lanes, shares):
    slices = Slices([1] * lanes, shares)
    return [lane for lane in range(lanes) if share in slices.shares_of(lane)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 12))
def test_shares_get_equal_work_from_unequal_lanes(loads, shares):
    slices, sizes = Slices(loads, shares), Counter()
    for lane, load in enumerate(loads):
        owners = [slices.share_of(shard(lane, n)) for n in range(max(1, 64 * load))]
        assert set(owners) <= set(slices.shares_of(lane)) <= set(range(shares))
        sizes.update(owners if load else [])
    assert all(abs(sizes[share] - 64 * sum(loads) / shares) <= 8 for share in range(shares))


@given(counts, counts, st.integers(0, 10**6), st.data())
def test_a_share_is_the_floor_of_lane_plus_mirrored_index(lanes, shares, number, data):
    lane = data.draw(st.integers(0, lanes - 1))
    phi = sum(Fraction(int(bit), 2**place) for place, bit in enumerate(reversed(f"{number:b}"), start=1))
    share = share_of(shard(lane, number), lanes, shares)
    assert share == math.floor((lane + phi) * shares / lanes)
    assert lane in lanes_of(share, lanes, shares)


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_share_opens_only_lanes_in_which_it_gets_shards(lanes, shares):
    owned = {(share_of(shard(lane, n), lanes, shares), lane) for lane in range(lanes) for n in range(128)}
    assert owned == {(share, lane) for share in range(shares) for lane in lanes_of(share, lanes, shares)}


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 400))
def test_slices_stay_balanced_wherever_the_lanes_end(lanes, shares, length):
    sizes = Counter(share_of(shard(lane, n), lanes, shares) for lane in range(lanes) for n in range(length))
    assert all(
        abs(sizes[share] - lanes * length / shares) <= 2 + math.log2(length) for share in range(shares)
    )


@given(counts, st.integers(1, 64), st.integers(1, 8), st.integers(0, 5000), st.data())
def test_a_task_has_the_same_shards_whatever_its_number_of_ranks(lanes, tasks, ranks, number, data):
    one = shard(data.draw(st.integers(0, lanes - 1)), number)
    assert share_of(one, lanes, tasks * ranks) // ranks == share_of(one, lanes, tasks)


SIZES = SampleSizes(
    Selections(
        {"h": HookRecord.named("h", store="float32", width=16, module="m", side="output")},
        RowSelection("all"),
    )
)
limits = st.builds(
    ShardLimits, bytes=st.integers(1, 60_000), tokens=st.integers(1, 400), sequences=st.integers(1, 9)
)


def samples_of(lengths):
    return [Sample(i, np.zeros(n, np.int32), {"docs": []}, np.zeros(n, bool)) for i, n in enumerate(lengths)]


def ordinals(cuts):
    return [[sample.ordinal for sample in cut.samples] for cut in cuts]


def fits(samples, limit):
    size = 1024 + sum(map(SIZES.of, samples))
    return (
        size <= limit.bytes
        and sum(s.length for s in samples) <= limit.tokens
        and len(samples) <= limit.sequences
    )


@given(st.lists(st.integers(1, 200), max_size=40), limits)
def test_cuts_keep_every_sequence_and_fill_each_shard_to_its_limit(lengths, limit):
    cuts = list(cut_shards(samples_of(lengths), SIZES.cost, limit))
    assert list(itertools.chain(*ordinals(cuts))) == list(range(len(lengths)))
    assert all(len(cut.samples) == 1 or fits(cut.samples, limit) for cut in cuts)
    assert not any(fits([*cut.samples, after.samples[0]], limit) for cut, after in itertools.pairwise(cuts))


@given(st.lists(st.integers(1, 200), max_size=40), limits)
def test_cutting_from_any_shard_on_gives_the_same_cuts(lengths, limit):
    samples = samples_of(lengths)
    cuts = ordinals(cut_shards(samples, SIZES.cost, limit))
    for number, cut in enumerate(cuts):
        assert ordinals(cut_shards(samples[cut[0] :], SIZES.cost, limit)) == cuts[number:]


def test_a_small_job_feeds_several_ranks_and_a_huge_one_risks_little():
    assert 200_000 / shard_limits(10**9, 200_000, has_model=True).tokens >= 8
    assert shard_limits(10**9, 10**13, has_model=True).tokens <= 3_000_000
