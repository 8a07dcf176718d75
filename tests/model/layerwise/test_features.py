"""A layer at a time beside the other features: each gives what it gives with the resident model."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import distcap
from distcap.errors import DistcapError
from distcap.model.capturer import Capturer
from distcap.model.checks.trial import NotLayerwiseError
from distcap.model.sweeper import Sweeper
from tests.model.layerwise.test_rows import assert_same_bytes
from tests.support import commands
from tests.support.jobs import make_texts, read_samples, shard_bytes
from tests.support.models import plain_sites, worst_error
from tests.support.saes import random_weights, save_lossy, save_saelens

LAYERWISE = "run.layerwise=true"


@pytest.mark.slow
def test_two_ranks_write_the_resident_files(cases, place, start_rank):
    case = cases("small")
    ranks = [start_rank(case, place, LAYERWISE, "--task", f"{number}/2") for number in range(2)]
    for rank in ranks:
        assert rank.wait() == 0, rank.said
    place.assert_holds(case)
    assert sum("a layer at a time" in log for log in place.logs(".log")) == 2


@pytest.mark.slow
def test_compiled_blocks_compute_with_the_weights_that_were_just_loaded(family, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend="eager", **rest))
    torch.compiler.reset()
    kept = assert_same_bytes(family("Llama")[0], ["resid_post.*"], run={"compile": True})
    assert "compiled blocks" in kept


@pytest.mark.slow
def test_latents_and_the_three_passes_of_a_splice(settings, tmp_path):
    sae, lossy = save_saelens(tmp_path / "sae", random_weights()), save_lossy(tmp_path / "lossy")
    latents = {"site": "resid_post.0", "sae": sae, "store": "topk:64"}
    for way in ("false", "true"):
        job = settings(tmp_path / way, f"run.layerwise={way}", "run.batch_tokens=512", "data.max_tokens=2000")
        job["model"]["splice"] = {"site": "resid_pre.2", "sae": lossy}
        job["capture"]["hooks"] = [latents, "loss", "base_loss", "ablated_loss"]
        assert distcap.run(job)
    assert shard_bytes(tmp_path / "true") == shard_bytes(tmp_path / "false")
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert commands.distcap("verify", tmp_path / "job.yaml", "--recompute", 3).returncode == 0


def test_capture_streams_a_named_model(tiny_model, monkeypatch):
    sweep, swept = Sweeper.sweep, []
    monkeypatch.setattr(Sweeper, "sweep", lambda *arguments: swept.append(1) or sweep(*arguments))
    texts, found = make_texts(20), []
    for way in (False, True):
        acts = distcap.capture(tiny_model, texts, "resid_post.2", run={"layerwise": way, "batch_tokens": 128})
        found.append(np.concatenate([acts[i]["resid_post.2"] for i in range(len(texts))]))
        assert bool(swept) == way
    assert found[0].size and found[0].tobytes() == found[1].tobytes()
    assert not torch.is_inference_mode_enabled()


@pytest.mark.slow
def test_auto_offloads_a_model_whose_blocks_cannot_take_turns(
    tiny_model, corpus, tmp_path, monkeypatch, caplog
):
    plain, left = GPT2Block.forward, {}

    def forward(block, hidden_states, *args, **kwargs):
        if block.attn.layer_idx == 0:
            left["first"] = hidden_states
        return plain(block, hidden_states, *args, **kwargs) + left["first"]

    monkeypatch.setattr(GPT2Block, "forward", forward)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, n_layer=8)
    model.save_pretrained(tmp_path / "model")
    job = {
        "output": tmp_path / "out",
        "model": {"name": tmp_path / "model"},
        "data": {"source": corpus, "max_tokens": 128},
        "tokens": {"tokenizer": str(tiny_model), "length": 64},
        "capture": {"hooks": ["resid_post.7"]},
        "run": {"device": "cpu", "threads": 1, "device_map": "auto", "max_memory": {"cpu": 400_000}},
    }
    assert distcap.run(job) and "Going on with run.layerwise=false" in caplog.text
    for sample in read_samples(tmp_path / "out"):
        expected = plain_sites(model, sample["tokens.npy"], 7)["resid_post.7"]
        assert worst_error(sample["resid_post.7.npy"], expected) < 1e-4
    (tmp_path / "job.yaml").write_text(json.dumps(job, default=str))
    verified = commands.distcap("verify", tmp_path / "job.yaml", "--recompute", 2)
    assert verified.returncode == 0, "recomputing a layer at a time must not mix up its samples either"


def refuse_trials(monkeypatch, error):
    """Of a model that does not fit. The list says of each trial whether it ran a layer at a time."""
    streamed = []

    def refuse(capturer, _):
        streamed.append(capturer.hooked.streamed is not None)
        raise error

    monkeypatch.setattr(Capturer, "trial", refuse)
    monkeypatch.setattr("distcap.model.layerwise.rule.resident_capacity", lambda *_: 0)
    return streamed


def test_auto_reports_any_other_refusal_without_loading_the_model_again(settings, tmp_path, monkeypatch):
    streamed = refuse_trials(monkeypatch, DistcapError("a hook is wrong"))
    with pytest.raises(DistcapError, match="a hook is wrong"):
        distcap.run(settings(tmp_path))
    assert streamed == [True]


@pytest.mark.parametrize("run", [{"layerwise": True}, {"max_memory": {"cpu": "1GB"}}])
def test_the_whole_model_is_not_loaded_against_the_jobs_word(settings, tmp_path, monkeypatch, run):
    streamed = refuse_trials(monkeypatch, NotLayerwiseError("its blocks keep state"))
    job = settings(tmp_path)
    with pytest.raises(DistcapError, match="its blocks keep state"):
        distcap.run(job | {"run": job["run"] | run})
    assert streamed == [True]
