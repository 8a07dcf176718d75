"""Whole jobs on pretrained models, read back with stock libraries."""

import dataclasses
import functools
import json
from pydoc_data.topics import topics

import datasets
import numpy as np
import pytest
import torch
import transformers

import distcap
from distcap.model.checks.plain import PlainModel
from distcap.model.planning import pin_model
from examples import dna
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples, write_jsonl
from tests.support.models import job_for, members_from, plain_sites, started, token_sample, worst_error

GPT2, SMOL, PYTHIA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
WORDS = topics["class"].split()
TEXTS = [" ".join(WORDS[:count]) for count in (19, 5, 20, 18)]


@functools.lru_cache(maxsize=1)
def plain_model(name):
    kind = {BERT: transformers.AutoModel, T5: transformers.T5EncoderModel}.get(
        name, transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(name, dtype=torch.float32)
    return functools.cache(lambda tokens: plain_sites(model, tokens, 3))


def run(folder, name, texts, tokens, **capture):
    data = {"source": write_jsonl(folder / "notes.jsonl", texts), "shuffle": False}
    model = {"name": name, "dtype": "float32"}
    job = {"model": model, "data": data, "tokens": tokens, "capture": capture}
    distcap.run(job | {"output": folder / "out", "run": {"threads": 1}})
    return read_samples(folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "positions"),
    [(name, p) for name in (GPT2, SMOL, PYTHIA) for p in ("all", "content", "last", "mean")]
    + [(BERT, "all"), (T5, "all")],
)
def test_stored_rows_match_a_plain_unbatched_pass(tmp_path, name, positions, caplog):
    plain, special = plain_model(name), transformers.AutoTokenizer.from_pretrained(name).all_special_ids
    # Past the fourth block, a deep model would only repeat what one job shows.
    whole = name != SMOL or positions == "all"
    sites = [site for site in plain((5, 6)) if site != "logits" and (whole or "." in site)]
    samples = run(
        tmp_path, name, TEXTS, {"mode": "truncate", "bos": name != T5}, hooks=sites, positions=positions
    )
    assert len(samples) == len(TEXTS) and "Going on without" not in caplog.text
    for sample in samples:
        tokens = sample["tokens.npy"]
        content = ~np.isin(tokens, special)
        for site in sites:
            rows = plain(tuple(tokens))[site]
            chosen = {
                "all": rows,
                "content": rows[content],
                "last": rows[-1:],
                "mean": rows[content].mean(0)[None],
            }
            assert worst_error(sample[f"{site}.npy"], chosen[positions]) < (
                5e-3 if name == PYTHIA else 1e-4
            ), site


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "site"), [("openai-community/gpt2", "resid_post.6"), (SMOL, "resid_post.14")]
)
def test_int8_keeps_the_variance_and_datasets_opens_the_shards(tmp_path, name, site):
    hooks = [
        site,
        {"site": site, "name": "small", "store": "int8"},
        {"site": site, "name": "half", "store": "bfloat16"},
    ]
    samples = run(tmp_path, name, [" ".join(WORDS[:250])], {"length": 128}, hooks=hooks)
    exact, codes, scales = (
        np.concatenate([sample[f"{member}.npy"][1:] for sample in samples])
        for member in (site, "small.int8", "small.scale")
    )
    lost = np.square(codes * np.repeat(scales, 32, axis=1) - exact).mean(0).sum() / exact.var(0).sum()
    assert 0 < lost < 5e-4
    assert (codes.nbytes + scales.nbytes) / exact.nbytes == pytest.approx(0.28, abs=0.005)
    files = str(tmp_path / "out/shards/*.tar")
    opened = datasets.load_dataset(
        "webdataset", data_files=files, split="train", cache_dir=tmp_path / "cache"
    )
    np.testing.assert_array_equal(opened[0][f"{site}.npy"], samples[0][f"{site}.npy"])


@pytest.mark.parametrize("store", ["float32", "bfloat16", "int8", "sign", "topk:4"])
def test_the_plan_is_within_five_percent_of_the_real_size(tiny_model, corpus, tmp_path, store):
    job = [
        f"output={tmp_path / 'out'}",
        f"model.name={tiny_model}",
        f"data.source={corpus}",
        "tokens.length=64",
        "run.threads=1",
    ]
    job += ["capture.hooks=[mlp_gate.*]", f"capture.store={store}"]
    planned = json.loads(commands.distcap("plan", *job, "--json").stdout)["bytes"]
    assert commands.distcap("generate", *job).returncode == 0
    assert planned == pytest.approx(
        sum(path.stat().st_size for path in tmp_path.glob("out/shards/*")), rel=0.05
    )


@pytest.mark.slow
def test_the_dna_example_finds_its_motif(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dna.main(["run.threads=1"])
    consensus = capsys.readouterr().out.split("fires hardest on ")[1][: len(dna.MOTIF)]
    assert any(dna.MOTIF[start : start + 5] in consensus for start in range(4))
    assert read_manifest("runs/dna")["totals"]["train"]["rows"] == {"motifs": 512 * 193, "context": 512 * 22}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [(PYTHIA, "auto"), (PYTHIA, "bfloat16"), (SMOL, "auto")])
def test_coarse_dtypes_keep_their_optimisations_and_verify_but_not_as_another_layer(name, dtype, caplog):
    tokens = np.array(
        transformers.AutoTokenizer.from_pretrained(name)(" ".join(WORDS[:70]))["input_ids"], np.int32
    )
    samples = [dataclasses.replace(token_sample(len(tokens)), input=tokens)]
    job = job_for({"name": name, "dtype": dtype}, ["resid_post.3", "resid_post.4"])
    with started(job, samples) as (capturer, hooks):
        [members] = members_from(capturer, samples)
    assert not [record for record in caplog.records if record.name.startswith("distcap")]
    plain = PlainModel(job, pin_model(job), hooks)
    assert plain.mismatch(samples[0], members) is None
    assert "differs" in plain.mismatch(
        samples[0], dict(zip(members, reversed(members.values()), strict=True))
    )
