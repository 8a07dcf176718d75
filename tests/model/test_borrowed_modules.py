"""A loader may return a module that its caller goes on using."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import distcap
from distcap.errors import DistcapError

HELD = []


def held():
    return HELD[-1]


@pytest.mark.parametrize(
    ("dtype", "run", "fails"),
    [
        ("auto", {}, None),
        ("bfloat16", {}, None),
        ("auto", {"device_map": {"": "disk"}}, None),
        ("bfloat16", {}, "in planning"),
        ("bfloat16", {}, "in a pass"),
    ],
)
def test_a_job_leaves_the_callers_module_as_it_was(tmp_path, dtype, run, fails):
    network = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(8, 3))
    HELD.append(network)
    network[0].eval().bias.requires_grad_(False)
    arrays = np.random.default_rng(0).standard_normal((6, 4, 5), np.float32)
    network(torch.tensor(arrays)).sum().backward()
    weights, grad = list(network.parameters()), network[3].weight.grad.clone()
    state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    attributes = [set(vars(module)) for module in network.modules()]
    arrays[5] = np.nan if fails == "in a pass" else 0
    np.save(tmp_path / "arrays.npy", arrays)
    job = {
        "output": str(tmp_path / "out"),
        "model": {"loader": f"{__name__}:held", "dtype": dtype},
        "data": {"source": str(tmp_path / "arrays.npy"), "kind": "arrays"},
        "capture": {"hooks": [{"module": "4" if fails == "in planning" else "3"}]},
        "run": {"threads": 1} | run,
    }
    with pytest.raises(DistcapError, match=r"no module|not finite") if fails else contextlib.nullcontext():
        distcap.run(job)
    assert [module.training for module in network.modules()] == [True, False, True, True, True]
    assert [weight.requires_grad for weight in network.parameters()] == [True, False, True, True, True, True]
    assert all(now is before for now, before in zip(network.parameters(), weights, strict=True))
    assert [set(vars(module)) for module in network.modules()] == attributes
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(network[3].weight.grad, grad, rtol=0, atol=0)
    network(torch.ones(2, 4, 5)).sum().backward()
