"""The exports for trainers of draft models, against a plain pass. tests/interop has their real readers."""

import os
from collections import Counter

import datasets
import pytest
import torch
from safetensors.torch import load_file

from distcap import Job, run
from distcap.convert.export import specforge
from tests.convert.test_formats import export
from tests.support.commands import distcap
from tests.support.drafts import CONFIG, assert_close_in_bfloat16


@pytest.fixture(scope="module")
def irregular(for_drafts, tmp_path_factory):
    """Four layers that are no default, one of them twice, and three hooks that cannot serve."""
    output = tmp_path_factory.mktemp("drafts") / "run"
    hooks = """[{site: resid_post.0, store: int8, name: rough}, 'resid_post.0,2,3,9', mlp_out.2,
        {site: resid_post.4, store: sign}, {site: final_norm, positions: '1:'}]"""
    keys = [f"output={output}", f"capture.hooks={hooks}", "capture.store=float32"]
    run(Job.from_file(CONFIG, [*for_drafts.job, *keys]))
    return output


def test_speculators_gets_block_inputs_and_the_state_before_the_norm(for_drafts, tmp_path):
    said = export(for_drafts.output, "speculators", tmp_path)
    assert "--target-layer-ids 2 5 7 " in said
    assert "Wrote 5 sequences" in said and "Left out 1 sequence in which the mask chooses no token" in said
    rows = datasets.load_from_disk(tmp_path)
    for number, (row, plain) in enumerate(zip(rows, for_drafts.samples, strict=True)):
        stored = load_file(tmp_path / "hidden_states" / f"hs_{number}.safetensors")
        assert row["input_ids"].tolist() == stored["token_ids"].tolist() == plain.ids
        assert (row["loss_mask"].tolist(), row["seq_len"]) == (plain.mask, len(plain.ids))
        assert stored["hidden_states"].dtype == torch.bfloat16
        expected = torch.stack([*(plain.states[layer] for layer in (2, 5, 7)), plain.last_block], dim=1)
        assert_close_in_bfloat16(stored["hidden_states"], expected)
    learnt = Counter(i for p in for_drafts.samples for i, chosen in zip(p.ids, p.mask, strict=True) if chosen)
    assert torch.load(tmp_path / "token_freq.pt", weights_only=True) == learnt


def test_specforge_gets_block_outputs_and_the_state_after_the_norm(for_drafts, tmp_path, monkeypatch):
    monkeypatch.setattr(specforge, "_FILES_A_FOLDER", 3)
    assert "aux_hidden_state_layer_ids to [1, 4, 6]" in export(for_drafts.output, "specforge", tmp_path)
    paths = sorted(tmp_path.glob("*/*"))
    assert [str(path.relative_to(tmp_path)) for path in paths[2:4]] == [
        "rows_0-3/data_2.ckpt",
        "rows_3-6/data_3.ckpt",
    ]
    for path, plain in zip(paths, for_drafts.samples, strict=True):
        stored = torch.load(path, weights_only=True)
        assert (stored["input_ids"].tolist(), stored["loss_mask"].tolist()) == (plain.ids, plain.mask)
        layers = torch.cat([plain.states[layer + 1] for layer in (1, 4, 6)], dim=1)
        assert_close_in_bfloat16(stored["aux_hidden_state"], layers[None])
        assert_close_in_bfloat16(stored["hidden_state"], plain.states[-1][None])
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in stored.values())


def test_hook_chooses_layers_and_among_two_stores_of_one(for_drafts, irregular, tmp_path):
    said = export(irregular, "speculators", tmp_path, "--hook", "resid_post.3", "--hook", "resid_post.0")
    assert "--target-layer-ids 1 4 " in said
    plain = for_drafts.samples[0]
    torch.testing.assert_close(
        load_file(tmp_path / "hidden_states" / "hs_0.safetensors")["hidden_states"],
        torch.stack([plain.states[1], plain.states[4], plain.last_block], dim=1),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("output", "arguments", "message"),
    [
        ("irregular", "speculators", "needs resid_post.1, resid_post.4, resid_post.6 (for every token"),
        ("irregular", "speculators --hook resid_post.4", "needs resid_post.4 (for every token"),
        ("irregular", "speculators --hook mlp_out.2", "which mlp_out.2 is not"),
        ("irregular", "speculators --hook resid_post.9", "one or more layers besides resid_post.9"),
        ("irregular", "specforge --hook resid_post.2", "three layers besides final_norm, not 1"),
        ("irregular", "specforge --hook rough --hook resid_post.2 --hook resid_post.3", "needs final_norm ("),
        ("packed", "speculators --hook resid_post.1", "and a loss mask, which"),
        ("packed", "specforge", "no default layers for a model of 3 blocks"),
        ("tokenised", "specforge", "needs a transformers language model's resid_post"),
    ],
)
def test_what_is_missing_is_named(request, output, arguments, message, tmp_path):
    done = distcap(
        "export", request.getfixturevalue(output), "--to", tmp_path, "--format", *arguments.split()
    )
    assert (done.returncode, os.listdir(tmp_path)) == (2, [])
    assert message in " ".join(done.stderr.split())


def test_specforge_takes_no_dtype(for_drafts, tmp_path):
    done = distcap(
        "export", for_drafts.output, "--to", tmp_path, "--format", "specforge", "--dtype", "float32"
    )
    assert done.returncode == 2 and "only bfloat16" in done.stderr


def test_a_mask_that_chooses_nothing_leaves_no_export(for_drafts, tmp_path):
    run(Job.from_file(CONFIG, [*for_drafts.job, f"output={tmp_path / 'run'}", "tokens.length=6"]))
    done = distcap("export", tmp_path / "run", "--to", tmp_path / "out", "--format", "speculators")
    assert (done.returncode, os.listdir(tmp_path)) == (2, ["run"])
    assert "chooses no token" in done.stderr


@pytest.fixture(scope="module")
def for_distilling(for_drafts, tmp_path_factory):
    output = tmp_path_factory.mktemp("drafts") / "run"
    hooks = "[{site: logits, store: 'topk:4'}, {site: resid_post.0, positions: '1:3'}, mlp_in.0, "
    hooks += "{site: mlp_gate.0, positions: first}]"
    keys = [f"output={output}", f"capture.hooks={hooks}", "capture.store=float32", "data.max_docs=2"]
    run(Job.from_file(CONFIG, [*for_drafts.job, *keys]))
    return output


def test_datasets_holds_the_mask_the_top_logits_and_a_hooks_own_positions(
    for_drafts, for_distilling, tmp_path
):
    export(for_distilling, "datasets", tmp_path)
    rows = datasets.load_from_disk(tmp_path)
    assert rows.features["mask"] == datasets.List(datasets.Value("bool"))
    assert "logits.positions" not in rows.features
    for row, plain in zip(rows.with_format("torch"), for_drafts.samples[:2], strict=True):
        assert (row["input_ids"].tolist(), row["mask"].tolist()) == (plain.ids, plain.mask)
        top = plain.logits.log_softmax(-1).topk(4)
        assert row["logits.indices"].tolist() == top.indices.tolist()
        torch.testing.assert_close(row["logits.values"], top.values, rtol=0, atol=1e-3)
        assert row["resid_post.0.positions"].tolist() == [1, 2]
        torch.testing.assert_close(row["resid_post.0"], plain.states[1][1:3], rtol=0, atol=1e-4)


def test_npz_pairs_no_rows_of_different_tokens(for_distilling, tmp_path):
    done = distcap("export", for_distilling, "--to", tmp_path, "--format", "npz")
    assert done.returncode == 2 and "differ in their positions" in " ".join(done.stderr.split())
