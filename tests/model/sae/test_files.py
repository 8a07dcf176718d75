import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import errors

from distcap.errors import DistcapError
from distcap.model.loading import pinning
from distcap.model.loading.pinning import pinned_files
from distcap.model.sae import autoencoder
from distcap.model.sae.files import pin_sae
from distcap.model.sae.formats import SPLICE_KEY, read_autoencoder
from tests.support.saes import WIDTH, random_weights, reconstruction, save_saelens, save_sparsify

ROWS = np.random.default_rng(1).normal(size=(20, WIDTH)).astype(np.float32)
WEIGHTS = random_weights()
JUMPING = WEIGHTS | {"threshold": np.linspace(0, 1, 64, dtype=np.float32)}
COMMIT = "c" * 40


def load(name, revision=None, **options):
    return read_autoencoder(pinned_files(pin_sae(str(name), revision, 0), 0, SPLICE_KEY), **options)


def assert_gives(sae, expected):
    np.testing.assert_allclose(sae(torch.from_numpy(ROWS)).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "settings", "meaning"),
    [
        (WEIGHTS, {}, {}),
        (WEIGHTS, {"apply_b_dec_to_input": False}, {"subtract_bias": False}),
        (JUMPING, {"architecture": "jumprelu"}, {}),
        (WEIGHTS, {"architecture": "topk", "k": 5}, {"k": 5}),
        (WEIGHTS, {"metadata": None, "activation_fn": "topk", "activation_fn_kwargs": {"k": 3}}, {"k": 3}),
        (WEIGHTS | {"scaling_factor": np.ones(64, np.float32)}, {"metadata": None, "lr": 0.1}, {}),
    ],
)
def test_saelens_folders_reconstruct_as_their_settings_say(tmp_path, weights, settings, meaning):
    assert_gives(load(save_saelens(tmp_path, weights, **settings)), reconstruction(ROWS, weights, **meaning))


def test_sparsify_folders_keep_the_k_largest_latents(tmp_path):
    assert_gives(load(save_sparsify(tmp_path, WEIGHTS, k=6)), reconstruction(ROWS, WEIGHTS, k=6))


@pytest.mark.parametrize("name", ["params.npz", ""])
def test_gemma_scope_subtracts_no_bias_from_the_input(tmp_path, name):
    np.savez(tmp_path / "params.npz", **JUMPING)
    assert_gives(load(tmp_path / name), reconstruction(ROWS, JUMPING, subtract_bias=False))
    assert load(tmp_path / name, shapes_only=True).width == WIDTH


@pytest.mark.parametrize(
    ("model", "hook_key", "stated", "centred"),
    [
        ("gpt2-small", "hook_point", None, True),
        ("gpt2-small", "hook_point", False, False),
        ("gpt2-small", "hook_name", None, None),
        ("pythia-70m", "hook_name", True, True),
        ("gemma-2b", "hook_point", None, False),
        ("gemma-2b", "hook_name", True, False),
    ],
)
def test_rows_are_centred_if_transformer_lens_had_centred_them(tmp_path, model, hook_key, stated, centred):
    options = {} if stated is None else {"center_writing_weights": stated}
    about = {
        "model_name": model,
        hook_key: "blocks.8.hook_resid_pre",
        "model_from_pretrained_kwargs": options,
    }
    sae = load(save_saelens(tmp_path, metadata=None, **about))
    assert sae.provenance == ("resid_pre.8", centred)
    mean = ROWS.mean(-1, keepdims=True) if centred else 0
    assert_gives(sae, reconstruction(ROWS - mean, WEIGHTS) + mean)


@pytest.mark.parametrize(
    ("folder", "site"),
    [
        ("models--google--gemma-scope-2b-pt-res/snapshots/c/layer_20/width_16k/l0_71", "resid_post.20"),
        ("gemma-scope-9b-pt-att/layer_3/width_16k/l0_12", "attn_z.3"),
        ("gemma-scope-9b-pt-mlp/layer_3/width_16k/l0_12", "mlp_out.3"),
        ("sae-llama-3-8b-32x/layers.10", "resid_post.10"),
        ("sae-pythia-70m-32k/layers.3.mlp", None),
    ],
)
def test_an_saes_place_in_its_release_names_its_site(tmp_path, folder, site):
    if "gemma" in folder:
        (tmp_path / folder).mkdir(parents=True)
        np.savez(tmp_path / folder / "params.npz", **JUMPING)
    else:
        earliest = {"expansion_factor": 2, "normalize_decoder": True, "signed": False}
        save_sparsify(tmp_path / folder, WEIGHTS, k=6, **earliest)
    assert load(tmp_path / folder, shapes_only=True).provenance.site == site


def test_a_large_batch_goes_through_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(autoencoder, "_MOST_LATENTS", 3 * 64)
    assert_gives(load(save_saelens(tmp_path)), reconstruction(ROWS, WEIGHTS))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"architecture": "gated"}, "architecture"),
        ({"normalize_activations": "expected_average_only_in"}, "normalize_activations"),
        ({"metadata": None, "normalize_activations": True}, "normalize_activations"),
        ({"metadata": None, "activation_fn_str": "tanh-relu"}, "activation_fn_str"),
        ({"invented_next_year": 1}, "invented_next_year"),
        ({"metadata": {"hook_head_index": 0}}, "hook_head_index"),
        ({"metadata": {"hook_name_out": "blocks.0.hook_mlp_out"}}, "hook_name_out"),
        ({"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": True}}}, "center_writing"),
        ({"architecture": "topk", "k": 65}, "k is 65"),
        ({"weights": JUMPING}, "threshold, which distcap would not use"),
        ({"architecture": "jumprelu"}, "no tensor threshold"),
        ({"weights": WEIGHTS | {"scaling_factor": np.full(64, 2, np.float32)}}, "finetuning_scaling_factor"),
        ({"weights": WEIGHTS | {"W_dec": WEIGHTS["W_enc"]}}, r"W_dec has the shape \[32, 64\]"),
    ],
)
def test_what_is_not_implemented_is_refused_from_the_headers(tmp_path, settings, named):
    with pytest.raises(DistcapError, match=named):
        load(save_saelens(tmp_path, **settings), shapes_only=True)


@pytest.mark.parametrize("setting", ["transcode", "skip_connection", "signed", "invented_next_year"])
def test_sparsify_settings_that_are_not_implemented_are_refused(tmp_path, setting):
    with pytest.raises(DistcapError, match=f"sets {setting} to true"):
        load(save_sparsify(tmp_path, WEIGHTS, k=6, **{setting: True}))


def test_a_gemma_scope_transcoder_is_not_taken_for_an_sae(tmp_path):
    (folder := tmp_path / "gemma-scope-2b-pt-transcoders").mkdir()
    np.savez(folder / "params.npz", **JUMPING)
    with pytest.raises(DistcapError, match="transcoders set"):
        load(folder)


@pytest.mark.parametrize("file", ["cfg.json", "sae_weights.safetensors", "params.npz"])
def test_a_damaged_file_is_named(tmp_path, file):
    save_saelens(tmp_path)
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(DistcapError, match=f"cannot read .*{file}"):
        load(tmp_path / file if file.endswith("npz") else tmp_path)


def test_wrong_paths_say_what_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_saelens("release/layers.3")
    with pytest.raises(DistcapError, match=r"such as release/layers\.3"):
        load("release")
    with pytest.raises(DistcapError, match=r"there is no release/layers\.4"):
        load("release/layers.4")
    with pytest.raises(DistcapError, match=r"model\.splice\.revision"):
        load("release/layers.3", "main")
    with pytest.raises(DistcapError, match="is a URL"):
        load("s3://bucket/sae")
    with pytest.raises(DistcapError, match=r"other format with model\.splice\.loader"):
        load(".")
    Path("release/layers.3/cfg.json").unlink()
    with pytest.raises(DistcapError, match=r"no cfg\.json beside it"):
        load("release/layers.3")


def test_a_file_that_changed_since_the_plan_is_refused(tmp_path):
    pinned = pin_sae(save_saelens(tmp_path), None, 0)
    (tmp_path / "cfg.json").write_text(json.dumps({"apply_b_dec_to_input": False}))
    with pytest.raises(DistcapError, match=r"cfg\.json has changed"):
        pinned_files(pinned, 0, SPLICE_KEY)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository of SAEs, in the layout of the Hub's cache. It lists the revisions that were asked for."""
    snapshot, asked = tmp_path / "snapshots" / COMMIT, []
    save_sparsify(snapshot / "layers.3", WEIGHTS, k=6)
    (snapshot / "layer_3/width_16k").mkdir(parents=True)
    np.savez(snapshot / "layer_3/width_16k/params.npz", **JUMPING)

    def download(repository, file, revision):
        assert repository == "owner/saes"
        asked.append(revision)
        if not (snapshot / file).is_file():
            reply = SimpleNamespace(status_code=404, headers={}, request=None)
            raise errors.RemoteEntryNotFoundError("no such file", response=reply)
        return str(snapshot / file)

    monkeypatch.setattr(pinning, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        ("layers.3", reconstruction(ROWS, WEIGHTS, k=6)),
        ("layer_3/width_16k/params.npz", reconstruction(ROWS, JUMPING, subtract_bias=False)),
    ],
)
def test_an_sae_inside_a_repository_is_pinned_to_its_commit(hub, inside, expected):
    pinned = pin_sae(f"owner/saes/{inside}", "v2", 0)
    assert (hub[0], pinned.name, pinned.revision) == ("v2", "owner/saes", COMMIT)
    hub.clear()
    assert_gives(read_autoencoder(pinned_files(pinned, 0, SPLICE_KEY)), expected)
    assert set(hub) == {COMMIT}


def test_a_repository_of_many_saes_asks_for_one(hub):
    with pytest.raises(DistcapError, match="OWNER/REPOSITORY/PATH"):
        load("owner/saes")
