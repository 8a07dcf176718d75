"""The order of a stream, on rows that are their own numbers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcap.format.plan.hooks import Member
from distcap.live.shuffle_buffer import Phases, ShuffleBuffer


def phases_of(total, phases, step, first=0):
    """Each phase's rows, from a model that gives `step` rows at a time."""
    buffer = ShuffleBuffer([Member("x", np.dtype(np.int64), 1)], phases, 0, [0], first)
    buffer.arrived = min(total, max(0, first - phases.reach) * phases.rows)
    memory, count = buffer.members["x"], None
    for number in itertools.count(first):
        while count is None and buffer.arrived < (number + phases.reach + 1) * phases.rows:
            if len(rows := np.arange(buffer.arrived, min(total, buffer.arrived + step))):
                buffer.add({"x": rows[:, None]}, np.arange(len(rows)))
            else:
                count = buffer.end()
        if count is not None and number >= count:
            return
        assert buffer.members["x"] is memory, "it outgrew its memory"
        slots = buffer.slots_of(number)
        yield memory[slots, 0].tolist()
        buffer.release(slots)


@given(st.integers(1, 400), st.integers(1, 4), st.integers(1, 3), st.integers(0, 20), st.integers(2, 60))
def test_each_row_comes_once_wherever_the_stream_ends_or_is_resumed(total, reach, part, first, step):
    phases = Phases(part * (2 * reach + 1), reach, step)
    whole = list(phases_of(total, phases, step))
    assert sorted(itertools.chain(*whole)) == list(range(total))
    assert list(phases_of(total, phases, 2, first)) == whole[first:]


@pytest.mark.parametrize(("rows", "length"), [(200_000, 128), (52_000, 1024)])
def test_a_phase_mixes_nearly_the_most_that_can_be_which_is_twice_what_is_held(rows, length):
    phases = Phases.within(rows, length)
    met = [len({row // length for row in found}) for found in phases_of(5 * rows, phases, phases.portion)]
    stretch = [np.ptp(found) for found in phases_of(5 * rows, phases, phases.portion)]
    assert np.median(stretch) > 1.75 * rows and min(stretch) > 0.85 * rows
    assert np.median(met) > 1.5 * rows / length


@given(st.integers(-10, 10**8), st.integers(1, 5000))
def test_phases_fit_whatever_holds_a_few_sequences(rows, longest):
    phases = Phases.within(rows, longest)
    assert phases.portion >= longest and phases.rows > 0
    assert phases.peak_rows <= max(rows, 4 * longest + 6)


def test_it_grows_for_a_sample_of_unforeseen_size():
    buffer = ShuffleBuffer([Member("x", np.dtype(np.int64), 1)], Phases(3, 1, 3), 0, [0], 0)
    for rows in (np.arange(4), np.arange(4, 50)):
        buffer.add({"x": rows[:, None]}, np.arange(len(rows)))
    served = [buffer.members["x"][buffer.slots_of(number), 0] for number in range(buffer.end())]
    assert sorted(np.concatenate(served)) == list(range(50))
