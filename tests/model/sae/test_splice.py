import json
import logging

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import distcap
from distcap.model.capture import predictions
from tests.support import commands
from tests.support.jobs import read_manifest, read_samples
from tests.support.saes import random_weights, reconstruction, save_identity, save_saelens

REVERSING = {"loader": "tests.support.saes:reversed_channels"}
MEASURED = ["loss", "base_loss", "kl"]


@pytest.fixture
def job(tiny, corpus, tmp_path):
    def make(splice, hooks, family="gpt2", **sections):
        return {
            "output": str(tmp_path / "out"),
            "model": {
                "name": tiny(family),
                "splice": None if splice is None else {"site": "resid_post.1"} | splice,
            },
            "data": {"source": str(corpus), "max_docs": 12},
            "tokens": {"length": 24, "mode": "truncate", "bos": True},
            "capture": {"hooks": hooks},
            "run": {"threads": 1},
        } | sections

    return make


def captured(job):
    distcap.run(job)
    return read_samples(job["output"])


def plain_model(job):
    return transformers.AutoModelForCausalLM.from_pretrained(job["model"]["name"]).requires_grad_(False)


def log_probabilities(model, tokens, path=None, change=None):
    """Of each next token, with all of a module's output but BOS's row changed."""

    def replace(module, inputs, output=None):
        rows = inputs if output is None else output
        rows = rows[0] if isinstance(rows, tuple) else rows
        rows[0, 1:] = change(rows[0, 1:])

    handle = None
    if path is not None:
        module = model.get_submodule(path)
        # The residual between attention and the MLP is the second norm's input.
        register = module.register_forward_pre_hook if "ln_2" in path else module.register_forward_hook
        handle = register(replace)
    logits = model(torch.tensor(tokens).long()[None]).logits[0, :-1]
    if handle:
        handle.remove()
    return logits.log_softmax(-1)


def assert_measures_equal_a_plain_pass(job, path, change):
    model = plain_model(job)
    for sample in captured(job):
        tokens = sample["tokens.npy"]
        base, spliced = log_probabilities(model, tokens), log_probabilities(model, tokens, path, change)
        targets = torch.tensor(tokens[1:]).long()
        expected = {
            "loss": functional.nll_loss(spliced, targets, reduction="none"),
            "base_loss": functional.nll_loss(base, targets, reduction="none"),
            "kl": functional.kl_div(spliced, base, reduction="none", log_target=True).sum(1),
        }
        zeroed = log_probabilities(model, tokens, path, torch.zeros_like)
        expected["ablated_loss"] = functional.nll_loss(zeroed, targets, reduction="none")
        assert expected["kl"].mean() > 1e-3
        for name in job["capture"]["hooks"]:
            rows = np.array([0, *expected[name]])[sample.get("positions.npy", slice(None))]
            np.testing.assert_allclose(sample[f"{name}.npy"][:, 0], rows, atol=1e-4)


@pytest.mark.parametrize(
    ("hooks", "layerwise"),
    [(["ablated_loss"], False), (["ablated_loss", "loss"], False), ([*MEASURED, "ablated_loss"], True)],
)
def test_ablated_loss_is_the_loss_with_zeros_at_the_site(job, hooks, layerwise):
    settings = job(REVERSING, hooks, run={"threads": 1, "layerwise": layerwise})
    assert_measures_equal_a_plain_pass(settings, "transformer.h.1", lambda rows: rows.flip(-1))


def test_stats_prints_the_share_of_the_loss_recovered(job, lossy_sae, tmp_path):
    # A random model must learn a little before zeros do it any harm.
    settings = job({"sae": lossy_sae}, ["loss", "base_loss", "ablated_loss"], tokens={"length": 24})
    samples = captured(settings | {"output": str(tmp_path / "untrained")})
    model = plain_model(settings).requires_grad_(True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for sample in samples * 2:
        tokens = torch.tensor(sample["tokens.npy"]).long()[None]
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "trained")
    settings["tokens"]["tokenizer"] = settings["model"]["name"]
    settings["model"]["name"] = str(tmp_path / "trained")
    samples = captured(settings)
    spliced, base, ablated = (
        np.concatenate([sample[f"{name}.npy"][1:] for sample in samples]).mean()
        for name in settings["capture"]["hooks"]
    )
    printed = commands.distcap("stats", settings["output"]).stdout
    share = float(printed.partition("share of the loss recovered")[2].split()[0])
    assert 0 < share < 1 and share == pytest.approx((ablated - spliced) / (ablated - base), abs=1e-4)


def test_an_identity_sae_gives_no_kl_and_the_base_loss(job, tmp_path):
    settings = job({"sae": save_identity(tmp_path / "sae"), "special": True}, MEASURED)
    model = plain_model(settings)
    for sample in captured(settings):
        assert not sample["kl.npy"].any()
        np.testing.assert_array_equal(sample["loss.npy"], sample["base_loss.npy"])
        tokens = torch.tensor(sample["tokens.npy"]).long()[None]
        assert sample["loss.npy"][1:].mean() == pytest.approx(float(model(tokens, labels=tokens).loss), 1e-5)


@pytest.mark.parametrize(
    ("family", "path", "returned"),
    [("bloom", "transformer.h.1", tuple), ("gemma2", "model.layers.1", torch.Tensor)],
)
def test_a_block_may_return_a_tuple_or_a_tensor(job, tmp_path, monkeypatch, family, path, returned):
    monkeypatch.setitem(predictions._PIECE_ELEMENTS, "cpu", 7 * 384)
    weights = random_weights()
    settings = job({"sae": save_saelens(tmp_path / "sae", weights)}, MEASURED, family)
    model, outputs = plain_model(settings), []
    model.get_submodule(path).register_forward_hook(lambda *call: outputs.append(call[-1]))
    model(torch.tensor([[1, 2]]))
    assert isinstance(outputs[0], returned)
    change = lambda rows: torch.from_numpy(reconstruction(rows.numpy(), weights))  # noqa: E731
    assert_measures_equal_a_plain_pass(settings, path, change)


@pytest.mark.parametrize(
    ("site", "path", "hooks", "positions"),
    [
        ("resid_pre.1", "transformer.h.0", ["loss"], "all"),
        ("mlp_gate.1", "transformer.h.1.mlp.c_fc", ["kl"], "all"),  # Which the fast path fuses with the GELU.
        ("mlp_hidden.-1", "transformer.h.2.mlp.act", MEASURED, "last"),  # Which it runs on stored rows only.
        ("resid_mid.1", "transformer.h.1.ln_2", MEASURED, "content"),
    ],
)
def test_other_sites_are_spliced_on_the_fast_path(job, caplog, site, path, hooks, positions):
    splice = REVERSING | {"site": site, "kwargs": {"scale": 0.5}}
    tokens = {"length": 24, "mode": "truncate", "bos": True, "overflow": "keep_start"}
    settings = job(splice, hooks, tokens=tokens, capture={"hooks": hooks, "positions": positions})
    with caplog.at_level(logging.WARNING):
        assert_measures_equal_a_plain_pass(settings, path, lambda rows: rows.flip(-1) / 2)
    assert all(message.startswith("tokens.overflow") for message in caplog.messages)


@pytest.mark.parametrize("special", [False, True])
def test_special_tokens_pass_through_unless_asked(job, special):
    hooks = ["resid_post.0", "resid_pre.1"]
    splice = REVERSING | {"site": "resid_pre.1", "special": special}
    samples = captured(job(splice, hooks, tokens={"length": 48}))
    tokens, before, after = (
        np.concatenate([s[f"{name}.npy"] for s in samples]) for name in ("tokens", *hooks)
    )
    is_special = tokens == 0
    assert is_special.sum() > len(samples)  # Separators, besides each sequence's BOS.
    np.testing.assert_array_equal(
        after, np.where(is_special[:, None] & (not special), before, before[:, ::-1])
    )


def test_stats_reports_what_the_sae_costs_and_verify_recomputes_it(job, lossy_sae):
    settings = job({"sae": lossy_sae}, [*MEASURED, "resid_post.2"])
    samples = captured(settings)
    means = {name: np.concatenate([s[f"{name}.npy"][1:] for s in samples]).mean() for name in MEASURED}
    measures = json.loads(commands.distcap("stats", settings["output"], "--json").stdout)["measures"]["train"]
    assert measures["mean_kl"] == pytest.approx(means["kl"], 1e-4)
    assert measures["cross_entropy_increase"] == pytest.approx(means["loss"] - means["base_loss"], abs=1e-5)
    assert "cross-entropy increase" in commands.distcap("stats", settings["output"]).stdout
    assert read_manifest(settings["output"])["model"]["splice"]["name"] == lossy_sae
    checked = commands.distcap("verify", settings["output"], "--recompute", 4)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_recompute_refuses_an_sae_that_was_trained_again(job, tmp_path):
    settings = job({"sae": save_saelens(tmp_path / "sae")}, ["kl"])
    distcap.run(settings)
    save_saelens(tmp_path / "sae", random_weights(seed=1))
    assert "has changed since" in commands.distcap("verify", settings["output"], "--recompute", 1).stderr


def test_a_model_spread_over_devices_is_spliced(job, tmp_path):
    kept = ["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "drop", "h.0", "h.2", "ln_f"))]
    run = {"threads": 1, "device_map": dict.fromkeys(kept, "cpu") | {"transformer.h.1": "disk"}}
    settings = job(REVERSING, MEASURED, run=run)
    assert_measures_equal_a_plain_pass(settings, "transformer.h.1", lambda rows: rows.flip(-1))


def plan(settings, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(settings))
    return commands.distcap("plan", tmp_path / "job.yaml")


def test_plan_refuses_a_wrong_width(job, tmp_path):
    refused = plan(job({"sae": save_identity(tmp_path / "sae", 48)}, ["kl"]), tmp_path)
    assert refused.returncode == 2
    assert "48 wide" in refused.stderr
    assert "32 wide" in refused.stderr


def test_plan_warns_of_an_sae_that_was_trained_on_other_rows(job, tmp_path):
    def warning(metadata):
        return plan(job({"sae": save_saelens(tmp_path / "sae", metadata=metadata)}, ["kl"]), tmp_path).stderr

    assert "trained on resid_pre.1" in warning({"hook_name": "blocks.1.hook_resid_pre"})
    assert warning({"hook_name": "blocks.2.hook_resid_pre"}) == ""
    assert "centred" in warning(None)


def test_an_sae_of_centred_rows_costs_what_it_does_in_a_model_with_centred_weights(job, tmp_path):
    weights, about = random_weights(), {"model_name": "gpt2-small", "hook_point": "blocks.2.hook_resid_pre"}
    settings = job({"sae": save_saelens(tmp_path / "sae", weights, metadata=None, **about)}, ["loss"])
    model = plain_model(settings)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    for name, weight in model.transformer.named_parameters():  # As TransformerLens does.
        if any(writer in name for writer in ("wte", "wpe", "c_proj")):
            weight -= weight.mean(-1, keepdim=True)

    def change(rows):
        return torch.from_numpy(reconstruction(rows.numpy(), weights))

    for sample in captured(settings):
        tokens = sample["tokens.npy"]
        spliced = log_probabilities(model, tokens, "transformer.h.1", change)
        expected = functional.nll_loss(spliced, torch.tensor(tokens[1:]).long(), reduction="none")
        np.testing.assert_allclose(sample["loss.npy"][1:, 0], expected, atol=1e-4)


def test_a_share_of_a_fused_projection_is_spliced(job):
    def reverse_keys(rows):
        queries, keys, values = rows.chunk(3, dim=-1)
        return torch.cat([queries, keys.flip(-1), values], dim=-1)

    settings = job(REVERSING | {"site": "attn_k.1"}, ["kl"])
    assert_measures_equal_a_plain_pass(settings, "transformer.h.1.attn.c_attn", reverse_keys)


@pytest.mark.parametrize(
    ("splice", "hooks", "message"),
    [
        (None, ["kl"], "Set model.splice"),
        ({}, ["kl"], "either sae"),
        ({"sae": "x", "kwargs": {"a": 1}}, ["kl"], "kwargs are passed to a loader"),
        (REVERSING | {"revision": "main"}, ["kl"], "revision is for an SAE on the Hub"),
        (REVERSING, ["resid_post.0"], "would change nothing"),
        (REVERSING, [{"site": "kl", "store": "sign"}], "kl is one number"),
        (REVERSING | {"site": "resid_post.*"}, ["kl"], "names 3 layers"),
        (REVERSING | {"site": "resid_post.7"}, ["kl"], "model.splice.site: 'resid_post.7' is out of range"),
        (REVERSING | {"site": "loss"}, ["kl"], "not replaced"),
        ({"loader": "tests.support.saes:linear", "kwargs": {"inputs": 8, "outputs": 8}}, ["kl"], "32 wide"),
        (
            {"loader": "tests.support.saes:linear", "kwargs": {"inputs": 32, "outputs": 8}},
            ["kl"],
            "same shape",
        ),
        ({"loader": "tests.support.saes:batch_centring"}, ["kl"], "depend on the batches"),
    ],
)
def test_plan_refuses_a_splice_that_cannot_work(job, tmp_path, splice, hooks, message):
    refused = plan(job(splice, hooks), tmp_path)
    assert refused.returncode == 2
    assert message in refused.stderr
