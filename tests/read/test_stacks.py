"""Ranges, lists and globs of hooks."""

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from tests.support.outputs import write_output


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    hooks = {f"resid_post.{layer}": 4 for layer in (10, 0, 2, 1, 4)}
    hooks |= {"mlp_in.0": 4, "mlp_in.1": 5, "mlp_gate.0": (4, "sign"), "h.10.ln": 4, "h.9.ln": 4}
    return write_output(tmp_path_factory.mktemp("layers") / "run", [9, 3, 20] * 3, hooks)


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        ("resid_post.*", [f"resid_post.{layer}" for layer in (0, 1, 2, 4, 10)]),
        ("resid_post.0-2", [f"resid_post.{layer}" for layer in (0, 1, 2)]),
        ("resid_post.10,0-1,1", [f"resid_post.{layer}" for layer in (0, 1, 10)]),
        ("resid_post.4-4", ["resid_post.4"]),
        ("h.*.ln", ["h.9.ln", "h.10.ln"]),
    ],
)
def test_several_hooks_are_stacked_in_layer_order(layers, asked, names):
    acts, stack = distcap.load(layers.url), np.stack([layers.stacked(name) for name in names], axis=1)
    np.testing.assert_array_equal(acts.arrays(asked, skip_special=True), stack[~layers.special])
    x, rows = next(acts.batches(asked, 50, with_rows=True))
    np.testing.assert_array_equal(x, stack[rows])
    x, rows = next(acts.batches([asked, names[0], "mlp_in.1"], 50, with_rows=True))
    np.testing.assert_array_equal(x[asked], stack[rows])
    np.testing.assert_array_equal(x[names[0]], stack[rows, 0])
    assert len(acts.frame(asked)) == len(stack)


def test_each_hook_of_a_stack_is_normalised_by_itself(layers):
    x = next(distcap.load(layers.url).batches("resid_post.0,2", normalize="standard", shuffle=False))
    stack = np.stack([layers.stacked("resid_post.0"), layers.stacked("resid_post.2")], axis=1)
    np.testing.assert_allclose(x, (stack - stack.mean(0)) / stack.std(0), atol=1e-5)


def test_a_glob_stacks_outputs_side_by_side_in_the_order_given(layers, tmp_path):
    other = write_output(
        tmp_path / "run", [9, 3, 20] * 3, {"resid_post.2": 4}, values=lambda *s: np.ones(s[2:])
    )
    stack = distcap.load({"z": layers.url, "a": other.url}).arrays("*/resid_post.2")
    np.testing.assert_array_equal(stack, np.stack([w.stacked("resid_post.2") for w in (layers, other)], 1))


def test_a_released_outputs_layers_stack_across_stores(released):
    stack = torch.cat([torch.stack([item["resid_post.0"], item["resid_post.1"]], 1) for item in released])
    np.testing.assert_array_equal(released.arrays("resid_post.*"), stack)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("resid_post.0-4", "no hook 'resid_post.3'"),
        ("resid_post.0-999999999", "no hook 'resid_post.3'"),
        ("resid_post.2-0", "lower one first"),
        ("resid_post.0,-1", "Write the layers' numbers"),
        ("attn_out.*", "has no hook"),
        ("mlp_in.*", "have 4 and 5 values a row"),
        ("mlp_*.0", "stored as"),
    ],
)
def test_hooks_that_are_missing_or_do_not_stack_are_refused(layers, asked, message):
    acts = distcap.load(layers.url)
    for read in (acts.arrays, acts.batches):
        with pytest.raises(DistcapError, match=message):
            read(asked)


def test_a_range_is_refused_where_one_hook_is_needed(layers):
    with pytest.raises(DistcapError, match="Name one hook"):
        distcap.load(layers.url).stats("resid_post.*")
