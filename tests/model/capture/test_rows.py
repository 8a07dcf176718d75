"""Stores, statistics and the non-finite check, on rows that the tests choose; and modules of any kind."""

import dataclasses

import numpy as np
import pytest
import torch

from distcap.errors import DistcapError
from distcap.format.plan.hooks import decode
from distcap.format.shard.statistics import combined
from distcap.model.checks.plain import PlainModel
from distcap.model.planning import pin_model, plan_hooks
from tests.model import networks
from tests.support.models import captured, job_for, members_from, started, token_sample, worst_error

STORES = ["float32", "float16", "bfloat16", "int8", "sign", "topk:3"]


def array_samples(arrays):
    return [
        dataclasses.replace(token_sample(1, i), input=array, special=None) for i, array in enumerate(arrays)
    ]


def array_job(function, hooks=({"module": "0"},), **capture):
    return job_for({"loader": f"tests.model.networks:{function}"}, list(hooks), kind="arrays", **capture)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("width", [5, 32, 45])
@pytest.mark.parametrize("store", STORES)
def test_stores_round_trip_and_an_in_place_relu_changes_nothing(store, width):
    arrays = normal(3, 6, width)
    arrays[1, 2] = 0
    job = array_job("passthrough", [{"module": "0"}, {"module": "1"}], store=store)
    found = np.stack([rows["0"] for rows in captured(job, array_samples(arrays))])
    if store == "int8":
        for start in range(0, width, 32):
            group = np.s_[..., start : start + 32]
            assert (abs(found - arrays)[group] <= abs(arrays[group]).max(-1, keepdims=True) / 253.9).all()
        return
    expected = {
        "float32": arrays,
        "float16": arrays.astype(np.float16),
        "bfloat16": torch.tensor(arrays).bfloat16().float().numpy(),
        "sign": arrays > 0,
        "topk:3": np.where(abs(arrays) >= np.sort(abs(arrays))[..., -3, None], arrays, 0),
    }
    np.testing.assert_array_equal(found, expected[store])


def assert_moments(moments, rows):
    rows = rows.astype(np.float64)
    assert moments.count == len(rows)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-9, atol=1e-5)
    np.testing.assert_allclose(moments.squares / len(rows), rows.var(0), rtol=2e-5, atol=1e-9)
    np.testing.assert_array_equal([moments.min, moments.max], [rows.min(0), rows.max(0)])
    np.testing.assert_array_equal(moments.positive, (rows > 0).sum(0))
    assert moments.norm_sum == pytest.approx(np.linalg.norm(rows, axis=1).sum(), rel=1e-5)


@pytest.mark.parametrize(("store", "mean"), [*((store, 0) for store in STORES), ("float32", 1e4)])
def test_statistics_are_numpys_over_the_stored_rows(store, mean):
    samples = array_samples(normal(9, 700, 150) + np.float32(mean))
    with started(array_job("passthrough", store=store), samples) as (capturer, hooks):
        statistics = combined(batch.wait().statistics for batch in capturer.capture(samples))
        rows = [decode(hooks["0"], list(members.values())) for members in members_from(capturer, samples)]
    assert_moments(statistics["0", "content"], np.concatenate(rows))


def test_statistics_part_special_rows_from_content_and_leave_padding_out(tiny_model):
    samples = [token_sample(length, length) for length in (40, 39, 38, 1)]
    with started(job_for(tiny_model, ["resid_post.0"]), samples) as (capturer, _):
        statistics = combined(batch.wait().statistics for batch in capturer.capture(samples))
        rows = np.concatenate([members["resid_post.0.npy"] for members in members_from(capturer, samples)])
    special = np.concatenate([sample.special for sample in samples])
    assert_moments(statistics["resid_post.0", "special"], rows[special])
    assert_moments(statistics["resid_post.0", "content"], rows[~special])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("store", STORES)
def test_no_store_hides_a_value_that_is_not_finite(store, value):
    arrays = normal(4, 6, 40)
    arrays[2, 5, 33] = value
    # Once cast to float16, an infinity looks like any other overflow.
    remedy = "float16 ends" if store == "float16" and np.isinf(value) else "The model itself"
    with pytest.raises(DistcapError, match=rf"0 is not finite at position 5 .* notes.txt, row 2\. {remedy}"):
        captured(array_job("passthrough", store=store), array_samples(arrays))


def test_overflow_in_the_cast_names_the_remedy():
    with pytest.raises(DistcapError, match="store this hook as bfloat16"):
        captured(array_job("passthrough", store="float16"), array_samples(normal(2, 3, 4) * 1e6))


def test_channels_first_hooks_differ_in_their_positions():
    arrays = [(normal(4, length) > 0).astype(np.uint8) for length in (64, 80, 64)]
    hooks = [{"module": name, "channels_first": True} for name in ("motifs", "context")] + [
        {"module": "head"}
    ]
    torch.manual_seed(42)
    network = networks.motifs().requires_grad_(False)
    for array, rows in zip(arrays, captured(array_job("motifs", hooks), array_samples(arrays)), strict=True):
        first = network.motifs(torch.tensor(array).float())
        assert worst_error(rows["motifs"], first.T) < 1e-5
        assert worst_error(rows["context"], network.context(network.pool(first)).T) < 1e-5
        assert worst_error(rows["head"], network(torch.tensor(array)[None])[None]) < 1e-5


def test_a_loader_over_tokens_is_never_padded():
    samples = [token_sample(length, length) for length in (30, 29, 30)]
    job = job_for({"loader": "tests.model.networks:over_tokens"}, [{"module": "1", "channels_first": True}])
    torch.manual_seed(42)
    network = networks.over_tokens().requires_grad_(False)
    for sample, rows in zip(samples, captured(job, samples), strict=True):
        assert worst_error(rows["1"], network(torch.tensor(sample.input)[None])[0].T) < 1e-5


@pytest.mark.parametrize("run", [{"max_memory": {"cpu": 1500}}, {"device_map": {"": "disk"}}, {}])
def test_a_loaders_module_takes_a_device_map(run):
    arrays, keys = normal(3, 4, 5), {"loader": "tests.model.networks:with_attention"}
    job = job_for(keys, [{"module": "3"}], kind="arrays", run={"device_map": "auto"} | run)
    with started(job, array_samples(arrays)) as (capturer, _):
        assert ("disk" in capturer.description) == bool(run)
        found = np.concatenate([rows["3.npy"] for rows in members_from(capturer, array_samples(arrays))])
    torch.manual_seed(42)
    network = networks.with_attention().eval().requires_grad_(False)
    assert worst_error(found, network(torch.tensor(arrays)).flatten(end_dim=1)) < 1e-5


def test_a_module_that_mixes_its_batch_gets_one_sample_a_pass():
    arrays = normal(3, 2, 5)
    found = [rows["0"] for rows in captured(array_job("mixes_the_batch"), array_samples(arrays))]
    np.testing.assert_array_equal(found, 2 * arrays)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("noisy", "other rows each time"),
        ("shared_activation", "runs 2 times"),
        ("never_the_same", "other weights than when the job was planned"),
        ("passtrough", "Did you mean 'passthrough'"),
        ("motifs", "has no module '0'"),
    ],
)
def test_doubtful_modules_are_refused(function, message):
    with pytest.raises(DistcapError, match=message):
        captured(array_job(function), array_samples(normal(3, 2, 5)))


@pytest.mark.parametrize("site_and_store", [*(("mlp_in.1", store) for store in STORES), ("logits", "topk:4")])
def test_the_plain_model_accepts_true_rows_and_no_others(family, site_and_store):
    site, store = site_and_store
    job, samples = job_for(family("Llama")[0], [site], store=store), [token_sample(20, i) for i in range(2)]
    with started(job, samples) as (capturer, hooks):
        first, second = members_from(capturer, samples)
    plain = PlainModel(job, pin_model(job), hooks)
    assert plain.mismatch(samples[0], first) is None
    assert f"{site} differs" in plain.mismatch(samples[0], second)
    one_wrong = {name: np.concatenate([rows[:-1], second[name][-1:]]) for name, rows in first.items()}
    assert "row 19" in plain.mismatch(samples[0], one_wrong)
    assert "is not" in plain.mismatch(samples[0], {name: rows[1:] for name, rows in first.items()})


@pytest.mark.parametrize(
    ("hooks", "outcome"),
    [
        (["resid_post.-1", "blocks.0.hook_resid_pre", "resid_post.2"], ["resid_post.2", "resid_pre.0"]),
        (
            ["mlp_in.*", {"site": "mlp_in.1-2", "name": "x"}],
            ["mlp_in.0", "mlp_in.1", "mlp_in.2", "x.1", "x.2"],
        ),
        ([{"module": "**.h.[01].ln_1", "side": "input"}], [f"transformer.h.{i}.ln_1.input" for i in (0, 1)]),
        (["resid_post.3"], "out of range; .* has blocks 0 to 2"),
        (["resid_psot.1"], "Did you mean 'resid_post'"),
        (["resid_post"], "needs a layer"),
        (["loss.1"], "has no layer"),
        (["blocks.0.hook_mlp_in"], "SAELens"),
        (["logits"], "needs a store of topk"),
        ([{"site": "loss", "store": "sign"}], "would ruin"),
        ([{"site": "mlp_in.0", "store": "topk:33"}], "smaller K"),
        (["mlp_in.0", {"site": "mlp_in.0", "store": "sign"}], "two hooks are named"),
        ([{"site": "mlp_in.0", "name": "tokens"}], "cannot be a hook's name"),
        ([{"site": "mlp_in.0", "name": "mlp_out.0"}], "is not that site"),
        ([{"module": "transformer.wpe"}], "one row a token"),
    ],
)
def test_hooks_are_named_or_refused(tiny_model, hooks, outcome):
    job = job_for(tiny_model, hooks)
    if isinstance(outcome, list):
        assert list(plan_hooks(job, pin_model(job), token_sample(3)).hooks) == outcome
    else:
        with pytest.raises(DistcapError, match=outcome):
            plan_hooks(job, pin_model(job), token_sample(3))


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_map_whose_channels_come_first_is_not_taken_as_rows_in_silence(channels_first, caplog):
    job = array_job("square_maps", [{"module": "*", "channels_first": channels_first}])
    plan_hooks(job, pin_model(job), array_samples(normal(1, 6, 6))[0])
    warned = [record.args[0] for record in caplog.records if "Set channels_first" in record.message]
    assert warned == ([] if channels_first else ["0", "1", "2", "3", "4"])
