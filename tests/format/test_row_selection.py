"""The values of `positions` and `pool`, and what follows from them without a model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.row_selection import RowSelection, marked_in, runs_of
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.overrides import overridden
from distcap.job.schema import parse_job

JOB = {
    "output": "out",
    "model": {"name": "m"},
    "data": {"source": "demo"},
    "capture": {"hooks": ["resid_pre.0"]},
}
BOUND = st.none() | st.integers(-9, 9)


def job_with(*overrides):
    return parse_job(overridden(JOB, overrides))


@given(st.integers(1, 12), BOUND, BOUND, st.none() | st.integers(1, 3))
def test_a_slice_is_pythons(length, start, stop, step):
    text = ":".join("" if part is None else str(part) for part in (start, stop, step))
    try:
        rows = JobRows.of(job_with(f"capture.positions={text}")).default
    except DistcapError:
        assert not any(range(any_length)[start:stop:step] for any_length in range(40))
    else:
        assert rows.among(np.zeros(length, bool)).tolist() == list(range(length)[start:stop:step])


@given(st.integers(1, 6), st.integers(-8, 8))
def test_an_index_is_pythons_or_finds_nothing(length, index):
    expected = [range(length)[index]] if -length <= index < length else []
    assert RowSelection(index).among(np.zeros(length, bool)).tolist() == expected


@given(st.lists(st.booleans(), min_size=1))
def test_marks_come_back_from_their_runs(flags):
    assert marked_in({"marks": {"user": runs_of(np.array(flags))}}, "user", len(flags)).tolist() == flags


@pytest.mark.parametrize("value", ["first", "0", "-2", "-5:", "{match: word}", "{span: [a, b]}"])
def test_a_stored_job_is_the_same_job(value):
    job = job_with(f"capture.positions={value}", f"capture.mask={value}", "capture.pool=max")
    assert fingerprint(parse_job(stored_settings(job) | {"output": "out"})) == fingerprint(job)
    assert fingerprint(job) != fingerprint(job_with("capture.pool=max"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["capture.positions=respones"], "capture.positions: 'respones' is not allowed.*'response'"),
        (["capture.positions=1.5"], "an index or a slice"),
        (["capture.positions=[1, 2]"], "an index or a slice"),
        (["capture.positions=::-1"], "step of 1 or more"),
        (["capture.positions=5:3"], "holds no token"),
        (["capture.mask={span: [a]}"], r"capture.mask: expected .*\[START, END\]"),
        (["capture.positions={match: a, span: [a, b]}"], "match: COLUMN"),
        (["capture.pool=sum"], "capture.pool: 'sum' is not allowed"),
        (["capture.positions=mean", "capture.pool=max"], "a pool already"),
        (["capture.hooks=[{site: loss, positions: true}]"], r"capture.hooks.0.positions: 'true'"),
    ],
)
def test_a_value_that_means_nothing_is_refused(overrides, message):
    with pytest.raises(DistcapError, match=message):
        job_with(*overrides)


@pytest.mark.parametrize(
    ("of_job", "of_hook", "expected"),
    [
        ("{positions: user, pool: max}", "", ("user", "max")),
        ("{positions: user, pool: max}", "positions: '1:'", ("1:", "max")),
        ("{positions: user, pool: max}", "positions: mean", ("content", "mean")),
        ("{positions: user}", "pool: mean", ("user", "mean")),
        ("{positions: mean}", "pool: max", ("content", "max")),
        ("{positions: mean}", "positions: all", ("all", None)),
        ("{positions: last}", "positions: 0", (0, None)),
    ],
)
def test_a_hooks_key_wins_over_the_jobs(of_job, of_hook, expected):
    (rows,) = JobRows.of(job_with(f"capture={of_job}", f"capture.hooks=[{{site: loss, {of_hook}}}]")).captured
    assert (rows.positions, rows.pool) == expected
