"""Hooks with `sae`, against a plain pass and NumPy."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

import distcap
from distcap.errors import DistcapError
from distcap.model.sae import autoencoder
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples, shard_bytes
from tests.support.saes import latents_of, random_weights, save_saelens, save_sparsify

WEIGHTS = random_weights(latents=300)
GATED = WEIGHTS | {"threshold": np.linspace(0.5, 6, 300, dtype=np.float32)}
ENCODERS = {
    "relu": lambda rows: latents_of(rows, WEIGHTS),
    "topk": lambda rows: latents_of(rows, WEIGHTS, k=7),
    "jump": lambda rows: latents_of(rows, GATED, subtract_bias=False),
}


@pytest.fixture
def saes(tmp_path):
    np.savez(tmp_path / "jump.npz", **GATED)
    return {
        "relu": save_saelens(tmp_path / "relu", WEIGHTS),
        "topk": save_sparsify(tmp_path / "topk", WEIGHTS, k=7),
        "jump": str(tmp_path / "jump.npz"),
    }


@pytest.fixture
def job(tiny, corpus, saes, tmp_path):
    def make(*hooks, positions="all", **sections):
        return {
            "output": str(tmp_path / "out"),
            "model": {"name": tiny("gpt2")},
            "data": {"source": str(corpus), "max_docs": 12},
            "tokens": {"length": 24, "mode": "truncate", "bos": True, "overflow": "keep_start"},
            "capture": {"hooks": list(hooks), "positions": positions},
            "run": {"threads": 1},
        } | sections

    return make


@pytest.fixture
def hook(saes):
    return lambda kind, **keys: {"site": "resid_post.1", "sae": saes[kind], "name": kind} | keys


@pytest.fixture
def residuals(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2")).requires_grad_(False)

    def of(sample):
        tokens = torch.tensor(sample["tokens.npy"]).long()[None]
        return model(tokens, output_hidden_states=True).hidden_states[2][0].numpy()

    return of


def dense(sample, name):
    values = sample[f"{name}.values.npy"]
    rows = np.zeros((len(values), 300), np.float32)
    np.put_along_axis(rows, sample[f"{name}.indices.npy"], values, axis=1)
    return rows


def largest(latents, k):
    return np.where(latents >= np.sort(latents, axis=1)[:, -k, None], latents, 0)


@pytest.mark.parametrize(
    ("positions", "layerwise"), [("all", False), ("content", True), ("last", False), ("mean", False)]
)
def test_several_saes_ride_one_pass_and_leave_it_alone(
    job, hook, residuals, monkeypatch, positions, layerwise
):
    monkeypatch.setattr(autoencoder, "_MOST_LATENTS", 300 * 10)  # A sequence takes several pieces.
    hooks = [hook(kind, store="topk:300") for kind in ENCODERS]
    settings = job(*hooks, "resid_post.1", positions=positions, run={"threads": 1, "layerwise": layerwise})
    distcap.run(settings)

    def chosen(rows):
        return {"all": rows, "content": rows[1:], "last": rows[-1:], "mean": rows[1:].mean(0)[None]}[
            positions
        ]

    for sample in read_samples(settings["output"]):
        rows = residuals(sample)
        assert_allclose(sample["resid_post.1.npy"], chosen(rows), atol=1e-4)
        for kind, encode in ENCODERS.items():
            assert encode(rows).any()
            assert_allclose(dense(sample, kind), chosen(encode(rows)), atol=1e-4)
    assert commands.distcap("verify", settings["output"], "--recompute", 4).returncode == 0


def test_the_store_is_the_saes_own_k_or_else_256(job, hook, saes):
    settings = job(hook("topk"), hook("relu"), {"site": "resid_post.0-1", "sae": saes["topk"]})
    settings["capture"]["store"] = "float16"
    distcap.run(settings)
    stores = {
        name: (h["store"], h["width"]) for name, h in read_manifest(settings["output"])["hooks"].items()
    }
    unnamed = dict.fromkeys(["latents.resid_post.0", "latents.resid_post.1"], ("topk:7", 300))
    assert stores == {"topk": ("topk:7", 300), "relu": ("topk:256", 300), **unnamed}


def test_rows_over_k_keep_their_largest_and_are_counted(job, hook, residuals):
    ks = {"relu": 150, "topk": 3, "jump": 300}
    settings = job(*(hook(kind, store=f"topk:{k}") for kind, k in ks.items()), shards={"size": "200kB"})
    distcap.run(settings)
    samples, manifest = read_samples(settings["output"]), read_manifest(settings["output"])
    assert len(manifest["shards"]) > 1
    rows = np.concatenate([residuals(sample) for sample in samples])
    content = np.concatenate([sample["tokens.npy"] for sample in samples]) != 0
    acts, printed = distcap.load(settings["output"]), commands.distcap("stats", settings["output"]).stdout
    for kind, k in ks.items():
        whole, stored = ENCODERS[kind](rows), np.concatenate([dense(sample, kind) for sample in samples])
        assert_allclose(stored, largest(whole, k), atol=1e-4)
        active = (whole > 0).sum(1)
        assert manifest["latents"]["train"][kind] == {
            "l0": pytest.approx(active[content].mean()),
            "dead": (stored[content].max(0) == 0).sum(),
            "rows_over_k": (active > k).sum(),
        }
        assert (f"{kind}: {(active > k).sum()} rows had more latents" in printed) == (kind != "jump")
        for skip_special, some in ((False, stored), (True, stored[content])):
            stats = acts.stats(kind, skip_special=skip_special)
            for field in ("mean", "std", "min", "max"):
                assert_allclose(getattr(stats, field), getattr(some, field)(0), atol=1e-5)
            assert_allclose(stats.share_positive, (some > 0).mean(0), atol=1e-6)
            assert stats.mean_norm == pytest.approx(np.linalg.norm(some, axis=1).mean(), rel=1e-5)
    assert 0 < manifest["latents"]["train"]["relu"]["rows_over_k"] < len(rows)


def test_no_tensor_holds_a_batch_of_a_wide_saes_latents(job, tmp_path, monkeypatch):
    monkeypatch.setattr(autoencoder, "_MOST_LATENTS", 2**22)
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    wide = save_saelens(tmp_path / "wide", random_weights(latents=100_000))
    settings = job({"site": "resid_post.0", "sae": wide}, run={"threads": 1, "optimize": False})
    with Watching():
        distcap.run(settings)
    assert read_manifest(settings["output"])["totals"]["train"]["tokens"] > 200
    assert 2**22 - 100_000 < max(sizes) <= 2**22


@pytest.mark.slow
def test_recompute_allows_for_rounding_and_notices_other_latents(job, hook, tiny, monkeypatch):
    settings = job(*map(hook, ENCODERS), model={"name": tiny("gpt2"), "dtype": "bfloat16"})
    distcap.run(settings)
    assert commands.distcap("verify", settings["output"], "--recompute", 12).returncode == 0
    right = autoencoder.Autoencoder._before_activation
    monkeypatch.setattr(
        autoencoder.Autoencoder, "_before_activation", lambda *given: right(*given).roll(1, 1)
    )
    done = commands.distcap("verify", settings["output"], "--recompute", 2)
    assert done.returncode and "relu differs from a plain pass" in done.stdout + done.stderr


def test_a_job_resumes_with_its_sae_and_refuses_a_changed_one(job, hook, saes, tmp_path):
    settings = job(hook("relu", store="topk:150"), shards={"size": "100kB"})
    distcap.run(settings)
    output = tmp_path / "out"
    shards, manifest = shard_bytes(output), read_manifest(output)
    shutil.copytree(saes["relu"], tmp_path / "kept")
    save_saelens(saes["relu"], random_weights(latents=300, seed=1))
    with pytest.raises(DistcapError, match=r"capture\.hooks: .*relu has changed"):
        distcap.run(settings)
    shutil.copytree(tmp_path / "kept", saes["relu"], dirs_exist_ok=True)
    (output / "shards" / max(shards)).unlink()
    distcap.run(settings)
    assert (shard_bytes(output), read_manifest(output)) == (shards, manifest)


def test_latents_that_are_not_finite_stop_the_job(job, tmp_path):
    broken = WEIGHTS | {"b_enc": np.where(np.arange(300) == 5, np.nan, 0).astype(np.float32)}
    with pytest.raises(DistcapError, match="not finite at position 0"):
        distcap.run(job({"site": "resid_post.1", "sae": save_sparsify(tmp_path / "nan", broken, k=7)}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"store": "float16"}, "stored sparse"),
        ({"store": "topk:301"}, "has 300 channels"),
        ({"site": "mlp_hidden.0"}, r"32 wide, but mlp_hidden\.0 is 128 wide"),
        ({"site": "loss"}, "no SAE encodes"),
        ({"name": "resid_post.1"}, "is the name of a site"),
        ({"sae": "./nowhere"}, r"^capture\.hooks: there is no nowhere"),
    ],
)
def test_a_hook_that_makes_no_sense_is_refused_at_planning(job, hook, no_weights, keys, message):
    no_weights()
    with pytest.raises(DistcapError, match=message):
        distcap.run(job(hook("topk", **keys)))


def test_joining_the_latents_of_different_saes_warns(job, hook, tmp_path, caplog):
    for name, kind in (("a", "relu"), ("b", "relu"), ("c", "jump")):
        distcap.run(job(hook(kind) | {"name": "latents"}) | {"output": tmp_path / name})
    distcap.load([tmp_path / "a", tmp_path / "b"])
    assert "different SAEs" not in caplog.text
    distcap.load([tmp_path / "a", tmp_path / "c"])
    assert "different SAEs in 'latents'" in caplog.text
