"""Each example runs on its own config, with a tiny model and less data."""

import gzip
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import commands
from tests.support.jobs import read_manifest, read_samples

ROOT = Path(__file__).parents[2]


@pytest.fixture
def small(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    return [f"model.name={tiny('gpt2')}", "run.threads=1"]


@pytest.fixture
def little_text(corpus):
    return [f"data.source={corpus}", "data.max_tokens=2k", "data.validation_tokens=256", "tokens.length=32"]


@pytest.fixture
def example(small, capsys):
    def run(script, config, *arguments):
        """The figures on each line that it prints, by the words before them."""
        runpy.run_path(f"examples/{script}.py")["main"]([str(ROOT / "configs" / config), *small, *arguments])
        lines = re.findall(r"^(.*?)((?: +-?\d+\.\d+)+)$", capsys.readouterr().out, re.M)
        return {name: [float(figure) for figure in figures.split()] for name, figures in lines}

    return run


def test_the_sparsity_predictor_beats_the_commonest_sign(example, little_text):
    printed = example("sparsity_predictor", "sparsity.yaml", *little_text, "--rank=16", "--epochs=20")
    train, held_out = (
        np.unpackbits(
            np.concatenate([s["mlp_gate.2.sign.npy"] for s in read_samples("runs/sparsity", split)]), 1
        )
        for split in ("train", "validation")
    )
    guess = np.broadcast_to(train.mean(0) > 0.5, held_out.shape)
    precision, recall = held_out[guess].mean(), guess[held_out == 1].mean()
    baseline = [precision, recall, 2 / (1 / precision + 1 / recall)]
    assert printed["each neuron's commonest sign"] == pytest.approx(baseline, abs=1e-3)
    assert printed["predictor of rank 16"][2] > baseline[2] + 0.05


@pytest.mark.slow
def test_the_trained_sae_is_spliced_in_and_adapted_to(example, small, little_text):
    printed = example(
        "topk_sae", "sae.yaml", *little_text, "--k=8", "--epochs=3", "--batch-size=32", "--lr=1e-2"
    )
    (explained,) = printed["variance explained on the validation split:"]
    assert explained > 0.5
    assert [path.name for path in Path("runs").iterdir()] == ["sae"]

    def run(command, config, *overrides):
        done = commands.distcap(command, ROOT / "configs" / config, *small, *little_text, *overrides)
        assert done.returncode == 0, done.stderr

    run("generate", "sae.yaml")
    run(
        "generate",
        "splice.yaml",
        "capture.hooks=[kl,resid_post.2]",
        "capture.positions=content",
        "output=rows",
    )
    rows, rebuilt = (
        np.concatenate(
            [sample["resid_post.2.npy"] for sample in read_samples(output, "validation")], dtype=float
        )
        for output in ("runs/sae-rows", "rows")
    )
    assert 1 - ((rebuilt - rows) ** 2).mean() / rows.var(0).mean() == pytest.approx(explained, abs=5e-3)

    run("generate", "splice.yaml")
    run("adapt", "adapt.yaml", "data.max_tokens=256", "adapt.layers=2")
    measures = read_manifest("runs/splice")["measures"]["validation"]
    spliced, base, zeroed = (measures[f"mean_{name}"] for name in ("loss", "base_loss", "ablated_loss"))
    recovered = printed["loss recovered on the validation split:"]
    assert recovered == pytest.approx([(zeroed - spliced) / (zeroed - base)], abs=2e-3)
    before = json.loads(Path("runs/adapt/results.json").read_text())["lora_ranks"]["16"]["validation_curve"][
        0
    ]
    assert before["kl"] == pytest.approx(measures["mean_kl"], 1e-3)
    assert before["base_loss"] == pytest.approx(measures["mean_base_loss"], 1e-5)


def test_the_probe_finds_a_label_that_the_last_token_gives_away_and_no_other(example):
    coins = np.random.default_rng(0).integers(2, size=60)
    lines = [f"note {i} is a {['row', 'shard'][i % 2]},{i % 2},{coin}" for i, coin in enumerate(coins)]
    Path("labelled.csv").write_text("\n".join(["statement,label,topic", *lines]))
    printed = example("linear_probe", "probe.yaml", "data.source=labelled.csv")
    given_away, coin = printed["resid_post.0"]
    assert given_away > 0.95
    assert coin < 0.75
    assert printed["the commonest label"][0] == 0.5


@pytest.mark.parametrize("keep", ["[]", "*"])
def test_the_probe_asks_for_its_labels_before_it_captures(example, capsys, keep):
    with pytest.raises(SystemExit):
        example("linear_probe", "probe.yaml", f"data.keep={keep}")
    assert "data.keep=label" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_gradients_cost_the_bits_that_stats_and_gzip_say(example):
    printed = example(
        "gradient_compression", "gradients.yaml", "tokens.length=128", "data.bytes.preprocess=[]"
    )
    bits = read_manifest("runs/gradients")["measures"]["train"]["bits_per_byte"]
    assert printed["the model"] == pytest.approx([bits], abs=1e-3)
    content = b"".join(array.tobytes() for array in load_file("examples/data/gradients.safetensors").values())
    assert printed["gzip"] == pytest.approx([8 * len(gzip.compress(content)) / len(content)], abs=0.05)
