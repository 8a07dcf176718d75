"""Edited rows are those of a plain pass with hand-written hooks."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import distcap
from distcap.model.capturer import Capturer
from distcap.model.edits.vectors import load_vector, pin_vectors
from distcap.model.sites.structure import BLOCK_SITES
from tests.support import commands
from tests.support.generating import WIDTH, changing, output_of
from tests.support.jobs import shard_bytes
from tests.support.models import job_for, plain_sites, worst_error

RANDOM = np.random.default_rng(0)
SEQUENCES = [RANDOM.integers(3, 97, length).tolist() for length in (19, 7, 30)]
ONE, OTHER = torch.tensor(RANDOM.normal(size=(2, WIDTH)), dtype=torch.float32)


@pytest.fixture(autouse=True)
def vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("one.npy", ONE)
    safetensors.torch.save_file({"direction": OTHER[None].clone()}, "other.safetensors")


def edited(source, edits, hooks, documents=SEQUENCES, **job):
    job = {"tokens": {"bos": False}, "run": {"threads": 1}} | job
    return distcap.capture(source, documents, hooks, model={"edits": edits}, **job)


def without(direction):
    return lambda rows: rows - (rows @ direction)[..., None] * direction / (direction @ direction)


def at(positions, change):
    def some(rows):
        new = rows.clone()
        new[:, positions] = change(rows[:, positions])
        return new

    return some


EDITS = [
    {"site": "resid_post.1", "add": "one.npy", "scale": -3, "positions": "-4:"},
    {"site": "resid_post.*", "project_out": "other.safetensors"},
    {"site": "attn_out.1", "zero": True, "positions": 2},
]


def by_hand(model):
    blocks = model.model.layers
    added = blocks[1], at(slice(-4, None), lambda rows: rows - 3 * ONE)
    zeroed = blocks[1].self_attn, at(2, torch.zeros_like)
    return changing([added, *((block, without(OTHER)) for block in blocks), zeroed])


def test_edits_apply_in_order_and_hooks_see_the_result(family):
    folder, model = family("Llama")
    acts = edited(folder, EDITS, ["resid_post.1", "attn_out.1"])  # The last block is not even loaded.
    for item, tokens in zip(acts, SEQUENCES, strict=True):
        with by_hand(model):
            expected = output_of(model, model.model.layers[1], tokens)
        assert worst_error(item["resid_post.1"].numpy(), expected) < 1e-4
        assert (item["resid_post.1"] @ OTHER).abs().max() < 1e-3
        assert item["attn_out.1"].any(1).tolist() == [position != 2 for position in range(len(tokens))]


@torch.no_grad()
def test_base_loss_and_kl_compare_with_the_unedited_model(family):
    _, model = family("Llama")
    for item in edited(model, EDITS, ["loss", "base_loss", "kl"]):
        tokens = item["tokens"]
        base = model(tokens[None]).logits[0, :-1].log_softmax(1)
        with by_hand(model):
            steered = model(tokens[None]).logits[0, :-1].log_softmax(1)
        expected = {
            "loss": -steered.gather(1, tokens[1:, None]),
            "base_loss": -base.gather(1, tokens[1:, None]),
            "kl": (base.exp() * (base - steered)).sum(1, keepdim=True),
        }
        for name, values in expected.items():
            assert worst_error(item[name][1:].numpy(), values) < 1e-4


def test_sequences_share_a_prefix_only_as_far_as_it_is_edited_alike(family, monkeypatch):
    folder, model = family("Llama")
    documents = [(SEQUENCES[2] * 3)[:length] for length in (70, 71, 72, 80)]
    edit = {"site": "resid_post.0", "add": "one.npy", "positions": "-3:"}
    seen, close = [], Capturer.close
    monkeypatch.setattr(Capturer, "close", lambda self: (seen.append(self.description), close(self)))
    acts = edited(folder, edit, "resid_post.2", documents, positions="last")
    assert "shared prefixes" in seen[0]
    for item, tokens in zip(acts, documents, strict=True):
        with changing([(model.model.layers[0], at(slice(-3, None), lambda rows: rows + ONE))]):
            expected = output_of(model, model.model.layers[2], tokens)[-1:]
        assert worst_error(item["resid_post.2"].numpy(), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT-2", "Phi-3", "Granite"])
def test_no_kernel_bypasses_an_edit_at_any_site(family, name, monkeypatch):
    monkeypatch.setattr("distcap.model.kernels.linear.uses_onednn", lambda _: True)
    _, model = family(name)
    plain = plain_sites(model, SEQUENCES[0], 2)
    for site in (f"{site}.2" for site in BLOCK_SITES if f"{site}.2" in plain):
        np.save("v.npy", vector := RANDOM.normal(size=plain[site].shape[1]))
        edit = {"site": site, "add": "v.npy", "positions": "3:"}
        slow = edited(model, edit, [site, "final_norm"], SEQUENCES[:1], run={"optimize": False})[0]
        assert worst_error(slow[site].numpy(), plain[site] + vector * (np.arange(19) >= 3)[:, None]) < 1e-4
        assert worst_error(slow["final_norm"].numpy(), plain["final_norm"]) > 1e-2
        fast = edited(model, edit, "final_norm", positions="last")[0]
        assert worst_error(fast["final_norm"].numpy(), slow["final_norm"][-1:]) < 1e-4


def test_an_edit_may_follow_a_marked_word(tiny_model):
    documents = [{"text": "the model reads each token", "word": word} for word in ("model", "token")]
    edit = {"site": "mlp_out.0", "zero": True, "positions": {"match": "word"}}
    acts = distcap.capture(tiny_model, documents, "mlp_out.0", model={"edits": edit}, output="out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    zeroed = [tokenizer.decode(item["tokens"][~item["mlp_out.0"].any(1)]) for item in acts]
    assert zeroed == [" model", " token"]
    assert commands.distcap("verify", "out", "--recompute", 2).returncode == 0


@pytest.mark.slow
def test_a_layer_at_a_time_gives_the_same_shards(settings):
    np.save("wide.npy", np.linspace(-1, 1, 32))
    edits = "[{site: resid_post.0,1, add: wide.npy, positions: '-3:'}, {site: attn_out.2, zero: true}]"
    common = (
        f"model.edits={edits}",
        "capture.hooks=[resid_post.1,kl]",
        "data.max_docs=12",
        "run.batch_tokens=128",
    )
    for layerwise in ("true", "false"):
        assert distcap.run(settings(layerwise, *common, f"run.layerwise={layerwise}"))
    assert shard_bytes("true") == shard_bytes("false")
    assert distcap.load("true").arrays("kl").max() > 1e-3


def _loaded(name):
    job = job_for({"name": "any", "edits": {"site": "resid_post.0", "add": name}}, "loss")
    return load_vector(pin_vectors(job.model)[name])


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "<i8"])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 1), (1, 1, 4)])
def test_a_vector_may_have_any_real_dtype_and_spare_axes(dtype, shape):
    np.save("v.npy", np.arange(4).astype(dtype).reshape(shape))
    assert _loaded("v.npy").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((2, 3)), r"has the shape \[2, 3\]"),
        (np.ones(0), "v.npy"),
        (np.array([1, np.nan]), "not finite"),
        (np.array([1e300]), "not finite"),
        (np.array([{"a": 1}]), "cannot read"),
        (np.array(["1"]), "cannot read"),
        (np.array([1j]), "cannot read"),
    ],
)
def test_a_file_that_is_not_one_vector_is_refused(array, message):
    np.save("v.npy", array)
    with pytest.raises(distcap.DistcapError, match=message):
        _loaded("v.npy")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"site": "mlp_hidden.0", "add": "one.npy"}, "one.npy is 24 wide, but mlp_hidden.0 of .* is 44 wide"),
        ({"add": "absent.npy"}, "there is no file absent.npy"),
        ({"add": "two.safetensors"}, r"holds 2 tensors \('a', 'b'\)"),
        ({"add": "one.pt"}, "not a .npy or .safetensors file"),
        ({"add": ONE}, "Save it with numpy.save"),
        ({"project_out": "zeros.npy"}, "no direction"),
        ({}, "exactly one of"),
        ({"zero": True, "add": "one.npy"}, "exactly one of"),
        ({"project_out": "one.npy", "scale": 2}, "scale multiplies"),
        ({"site": "resid_post.2", "zero": True}, "every hook comes before resid_post.2"),
        ({"site": "resid_post.9", "zero": True}, "model.edits: 'resid_post.9' is out of range"),
        ({"site": "logits", "zero": True}, "not edited"),
    ],
)
def test_a_bad_edit_is_refused_at_planning(family, no_weights, edit, message):
    safetensors.torch.save_file({"a": ONE.clone(), "b": OTHER.clone()}, "two.safetensors")
    torch.save(ONE, "one.pt")
    np.save("zeros.npy", np.zeros(WIDTH))
    no_weights()
    with pytest.raises(distcap.DistcapError, match=message):
        edited(family("Llama")[1], {"site": "resid_post.0"} | edit, "resid_post.1")
