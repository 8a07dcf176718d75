import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distcap.errors import DistcapError
from distcap.read.fetching import REQUEST_BYTES, requests_for
from distcap.read.sampler.order import EpochOrder, Mixing
from distcap.read.sampler.schedule import Schedule
from distcap.read.split import starts_of

mixings = st.builds(Mixing, st.integers(1, 30), st.integers(1, 40), st.integers(1, 8))


@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=30), mixings, st.integers(1, 300), st.integers(0, 9)
)
def test_ranges_of_an_order_cover_every_row_once(counts, mixing, step, seed):
    total, order = sum(counts), EpochOrder(starts_of(counts), mixing, seed, epoch=0)
    ranges = [order.rows(start, min(total, start + step)).tolist() for start in range(0, total, step)]
    assert sorted(row for part in ranges for row in part) == list(range(total))
    assert all(part == sorted(part) for part in ranges)


def test_a_range_of_a_huge_order_spans_the_output_and_touches_few_shards():
    shards, rows = 50_000, 70_000
    order = EpochOrder(starts_of([rows] * shards), Mixing(80, 1536, 256), seed=0, epoch=0)
    touched = np.unique(order.rows(2_000_000_000, 2_000_000_000 + 80 * 1536) // rows)
    assert 250 <= len(touched) <= 512
    assert np.histogram(touched, 20, (0, shards))[0].min() >= 10


def test_consecutive_ranges_are_not_each_others_continuation():
    order = EpochOrder(starts_of([1_000_000]), Mixing(10, 1000, 256), seed=0, epoch=0)
    first, second = order.rows(0, 10_000), order.rows(10_000, 20_000)
    assert np.isin(first + 10, second).mean() < 0.05


@given(st.integers(1, 400), st.integers(1, 20), st.integers(1, 7), st.booleans(), st.integers(-5, 90))
def test_ranks_get_equally_many_batches_that_tile_the_order(rows, size, world_size, drop_last, fill_rows):
    try:
        schedules = [Schedule.of(rows, size, r, world_size, drop_last, fill_rows) for r in range(world_size)]
    except DistcapError:
        assert rows < size * world_size or (size == 1 and rows % world_size)
        return
    assert len({(s.batches, s.least_fill_rows) for s in schedules}) == 1
    place = 0
    for schedule in schedules:
        for fill in schedule.fills_from(0, 1):
            assert fill.start == place
            assert fill.stop - fill.start <= min(schedule.most_fill_rows, max(size, fill_rows))
            for batch in fill.batches:
                count = schedule.start_of(batch + 1) - schedule.start_of(batch)
                assert count == size if drop_last or batch < schedule.batches - 2 else 0 < count <= size
                place += count
    assert place == (rows - rows % (size * world_size) if drop_last else rows)


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 60), st.integers(0, 200))
def test_a_start_leaves_exactly_the_later_batches(rows, size, fill_rows, start):
    schedule = Schedule.of(rows, size, 0, 1, False, fill_rows)

    def listed(start):
        return [(f.epoch, f.start, f.stop, n) for f in schedule.fills_from(start, 3) for n in f.batches]

    assert listed(start) == listed(0)[start:]


def test_near_spans_share_a_request_and_long_ones_are_cut():
    sizes = {0: 100, 150: 100, 1000: 10, 5000: REQUEST_BYTES + 7}
    requests = requests_for([(at, memoryview(bytearray(size))) for at, size in sizes.items()], gap=50)
    cut = 5000 + REQUEST_BYTES
    assert [(r.start, r.end) for r in requests] == [(0, 250), (1000, 1010), (5000, cut), (cut, cut + 7)]
