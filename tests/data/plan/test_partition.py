"""Pieces, divided among lanes."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from distcap.data.plan import partition
from distcap.format.plan.data_plan import Piece

PIECES = st.lists(st.integers(0, 10**12), min_size=1, max_size=40).map(
    lambda sizes: [Piece(index // 3, size, index) for index, size in enumerate(sizes)]
)


@given(PIECES, st.integers(1, 40), st.integers(0, 99))
def test_the_partition_gives_each_piece_to_one_lane_and_balances_bytes(pieces, lanes, seed):
    assigned = partition.balanced_lanes(pieces, min(lanes, len(pieces)), seed)
    assert sorted(itertools.chain(*assigned)) == sorted(pieces)
    assert all(assigned)
    loads = [sum(piece.size for piece in lane) for lane in assigned]
    assert max(loads) - min(loads) <= max(piece.size for piece in pieces) + len(pieces)


@given(PIECES, st.integers(1, 40))
def test_unshuffled_lanes_are_consecutive_runs(pieces, lanes):
    assigned = partition.consecutive_lanes(pieces, min(lanes, len(pieces)))
    assert list(itertools.chain(*assigned)) == pieces
    assert len(assigned) == min(lanes, len(pieces))
    assert all(assigned)


def test_a_lane_holds_at_least_a_window():
    assert partition.wanted_lanes(63 * 10**6, unpacked=10**9) == 1
    assert partition.wanted_lanes(10**9, unpacked=4 * 10**9) == 250
    assert partition.wanted_lanes(300 * 10**9, unpacked=800 * 10**9) == 1024
