"""`sparse=True` and `top`."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distcap
from distcap.errors import DistcapError
from distcap.read.top import ChannelLeaders
from tests.support.outputs import noise, write_output


def dense(values, indices, width):
    rows = np.zeros((len(values), width), np.float32)
    np.put_along_axis(rows, np.asarray(indices), np.asarray(values), axis=1)
    return rows


def strongest(rows, k):
    order = np.argsort(-rows, axis=0, kind="stable")[:k]
    return np.take_along_axis(rows, order, axis=0).T, order.T


@pytest.fixture(scope="module")
def latents(tmp_path_factory):
    hooks = {"z.0": (40, "topk:3"), "z.1": (40, "topk:3"), "h": 5}
    written = write_output(tmp_path_factory.mktemp("latents") / "run", [9, 30, 2] * 6, hooks, values=noise)
    for hook in ("z.0", "z.1"):
        rows = written.stacked(hook)
        written.rows[hook] = [rows * (np.abs(rows) >= np.sort(np.abs(rows))[:, -3:-2])]
    return written


def test_sparse_rows_are_the_dense_ones_as_pairs(latents):
    acts, rows = distcap.load(latents.url), latents.stacked("z.0")
    np.testing.assert_array_equal(dense(*acts.arrays("z.0", sparse=True), 40), rows)
    x, numbers = next(acts.batches(["z.0", "h"], 64, sparse=True, with_rows=True))
    assert (x["z.0"].values.shape, x["z.0"].indices.dtype) == ((64, 3), torch.int64)
    np.testing.assert_array_equal(dense(*x["z.0"], 40), rows[numbers])
    np.testing.assert_array_equal(x["h"], latents.stacked("h")[numbers])
    for values, indices in (
        acts.arrays("z.*", sparse=True),
        next(acts.batches("z.*", shuffle=False, sparse=True)),
    ):
        np.testing.assert_array_equal(dense(values[:, 1], indices[:, 1], 40), latents.stacked("z.1"))


def test_sparse_rows_are_scaled_but_never_shifted(latents):
    acts, rows = distcap.load(latents.url), latents.stacked("z.0")
    pair = next(acts.batches("z.0", sparse=True, shuffle=False, normalize="max"))
    np.testing.assert_allclose(dense(*pair, 40), rows / np.where(rows.max(0) > 0, rows.max(0), 1), rtol=1e-6)
    with pytest.raises(DistcapError, match=r"would make the rows of 'z\.0' dense"):
        acts.batches("z.0", sparse=True, normalize="standard")


@pytest.mark.parametrize("hook", ["z.0", "h"])
@pytest.mark.parametrize("skip_special", [False, True])
def test_top_is_numpys_sort_of_the_dense_rows(latents, hook, skip_special):
    kept = np.flatnonzero(~latents.special | (not skip_special))
    values, order = strongest(latents.stacked(hook)[kept], 12)
    found = distcap.load(latents.url).top(hook, 12, skip_special)
    np.testing.assert_array_equal(found[0], values)
    np.testing.assert_array_equal(found[1], kept[order])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 8), st.integers(1, 30), st.integers(-4, 1))
def test_ties_negatives_and_dead_channels_rank_as_in_dense_rows(seed, width, k, step, low):
    rng = np.random.default_rng(seed)
    indices = rng.random((60, width)).argsort()[:, : rng.integers(1, width + 1)]
    values = rng.integers(low, low + 4, indices.shape).astype(np.float32)
    best = ChannelLeaders(width + 1, k)
    for first in range(0, 60, step):
        part = slice(first, first + step)
        best.add_sparse(values[part], indices[part], np.arange(60)[part], rest_is_zero=True)
    best.settle()
    np.testing.assert_array_equal([best.values, best.rows], strongest(dense(values, indices, width + 1), k))


def test_a_released_outputs_top_k_stores_are_read_as_pairs(released):
    rows = np.concatenate([item["mlp_hidden.1"] for item in released])
    np.testing.assert_array_equal(dense(*released.arrays("mlp_hidden.1", sparse=True), rows.shape[1]), rows)
    logits = dense(*released.arrays("logits"), released.hooks["logits"])
    values, order = strongest(np.where(logits == 0, -np.inf, logits), 4)
    found = released.top("logits", 4)
    np.testing.assert_array_equal(found[0], values)
    np.testing.assert_array_equal(found[1], np.where(np.isinf(values), -1, order))


def test_wide_latents_are_never_made_dense():
    rng, best = np.random.default_rng(0), ChannelLeaders(20_000, 2)
    indices = rng.integers(0, 5000, (20_000, 4)) + 5000 * np.arange(4)
    values = rng.random(indices.shape, np.float32)
    tracemalloc.start()
    try:
        best.add_sparse(values, indices, np.arange(20_000), rest_is_zero=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000 * 20_000 * 4 / 100


def test_more_rows_than_there_are_is_refused(latents):
    with pytest.raises(DistcapError, match="k=247 is more than the 246 rows"):
        distcap.load(latents.url).top("h", 247)
