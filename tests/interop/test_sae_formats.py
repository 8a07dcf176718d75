"""SAEs saved by the real SAELens and sparsify give the same reconstructions and latents in distcap."""

import os
import subprocess

import numpy as np
import pytest
import torch

import distcap
from distcap.errors import DistcapError
from distcap.model.sae.files import local_files
from distcap.model.sae.formats import read_autoencoder

pytestmark = pytest.mark.interop

SAVE = """
import json, sys
from pathlib import Path
from unittest import mock
import numpy as np, sae_lens as lens, sparsify, torch
from sae_lens.loading import pretrained_sae_loaders as loaders

root = Path(sys.argv[1])
torch.manual_seed(0)
rows = torch.randn(50, 24) * 3 + 1
np.save(root / "rows.npy", rows.numpy())
torch.set_grad_enabled(False)
size = {"d_in": 24, "d_sae": 96}

def scrambled(sae):
    for name, parameter in sae.named_parameters():
        parameter.uniform_() if "threshold" in name else parameter.normal_(std=0.25)
    return sae

def record(name, sae):
    if isinstance(sae, sparsify.SparseCoder):
        reconstruction, top = sae(rows).sae_out, sae.encode(rows)
        latents = torch.zeros(50, 96).scatter(1, top.top_indices, top.top_acts)
    else:
        reconstruction, latents = sae(rows), sae.encode(rows)
    np.save(root / f"{name}.npy", reconstruction.float().numpy())
    np.save(root / f"{name}.latents.npy", latents.to_dense().numpy())

for name, sae in {
    "standard": lens.StandardSAE(lens.StandardSAEConfig(**size)),
    "no-input-bias": lens.StandardSAE(lens.StandardSAEConfig(**size, apply_b_dec_to_input=False)),
    "constant-norm": lens.StandardSAE(
        lens.StandardSAEConfig(**size, normalize_activations="constant_norm_rescale")
    ),
    "jumprelu": lens.JumpReLUSAE(lens.JumpReLUSAEConfig(**size)),
    "topk": lens.TopKSAE(lens.TopKSAEConfig(**size, k=7)),
    "topk-rescaled": lens.TopKSAE(lens.TopKSAEConfig(**size, k=7, rescale_acts_by_decoder_norm=True)),
    "topk-layer-norm": lens.TopKSAE(lens.TopKSAEConfig(**size, k=7, normalize_activations="layer_norm")),
    "training-standard": lens.StandardTrainingSAE(lens.StandardTrainingSAEConfig(**size)),
    "training-jumprelu": lens.JumpReLUTrainingSAE(lens.JumpReLUTrainingSAEConfig(**size)),
    "training-topk": lens.TopKTrainingSAE(lens.TopKTrainingSAEConfig(**size, k=7)),
    "gated": lens.GatedSAE(lens.GatedSAEConfig(**size)),
    "unfolded-norm": lens.StandardSAE(
        lens.StandardSAEConfig(**size, normalize_activations="expected_average_only_in")
    ),
}.items():
    scrambled(sae).save_model(root / name)
    record(name, sae)

batch_topk = scrambled(lens.BatchTopKTrainingSAE(lens.BatchTopKTrainingSAEConfig(**size, k=7)))
batch_topk.topk_threshold.fill_(1.5)
batch_topk.save_inference_model(root / "batch-topk")
record("batch-topk", lens.SAE.load_from_disk(root / "batch-topk"))

scrambled(lens.TopKSAE(lens.TopKSAEConfig(**size, k=5))).save_model(root / "before-version-6")
flat = size | {"dtype": "float32", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}, "lr": 1e-4}
(root / "before-version-6/cfg.json").write_text(json.dumps(flat))
record("before-version-6", lens.SAE.load_from_disk(root / "before-version-6"))

kinds = {"sparsify": {}, "transcoder": {"transcode": True}, "groupmax": {"activation": "groupmax"}}
for name, settings in kinds.items():
    sae = scrambled(sparsify.SparseCoder(24, sparsify.SparseCoderConfig(expansion_factor=4, k=8, **settings)))
    sae.save_to_disk(root / name)
    record(name, sae)

# Gemma Scope has no library that saves, so SAELens's reader of its files is the reference.
(root / "gemma").mkdir()
arrays = scrambled(lens.JumpReLUSAE(lens.JumpReLUSAEConfig(**size))).state_dict()
np.savez(root / "gemma/params.npz", **{name: array.numpy() for name, array in arrays.items()})
with mock.patch.object(loaders, "hf_hub_download", return_value=root / "gemma/params.npz"):
    read = loaders.gemma_2_sae_huggingface_loader
    settings, arrays, _ = read("gemma-scope-2b-pt-res", "layer_0", cfg_overrides=size)
sae = lens.SAE.from_dict(loaders.handle_config_defaulting(settings))
sae.load_state_dict(arrays)
record("gemma", sae)
"""

SAME = """
    standard no-input-bias constant-norm jumprelu topk topk-rescaled topk-layer-norm training-standard
    training-jumprelu training-topk batch-topk before-version-6 sparsify gemma
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saes")
    command = [os.environ["DISTCAP_PEERS_PYTHON"], "-c", SAVE, str(root)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return root


@pytest.mark.parametrize("name", SAME.split())
def test_reconstruction_equals_the_librarys(saved, name):
    ours = read_autoencoder(local_files(saved / name))(torch.from_numpy(np.load(saved / "rows.npy")))
    np.testing.assert_allclose(ours.numpy(), np.load(saved / f"{name}.npy"), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def encoded(saved):
    """One job, in which every SAE encodes those rows."""
    np.save(saved / "input.npy", np.load(saved / "rows.npy").reshape(5, 10, 24))
    hooks = [{"module": "0", "sae": saved / name, "name": name} for name in SAME.split()]
    distcap.run(
        {
            "output": saved / "latents",
            "model": {"loader": "tests.support.saes:identity"},
            "data": {"source": saved / "input.npy", "kind": "arrays", "shuffle": False, "lanes": 1},
            "capture": {"hooks": hooks},
        }
    )
    return distcap.load(saved / "latents")


@pytest.mark.parametrize("name", SAME.split())
def test_stored_latents_equal_the_librarys_encode(saved, encoded, name):
    expected = np.load(saved / f"{name}.latents.npy")
    np.testing.assert_allclose(encoded.arrays(name), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gated", "architecture"),
        ("unfolded-norm", "normalize_activations"),
        ("transcoder", "transcode"),
        ("groupmax", "activation"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, name, setting):
    with pytest.raises(DistcapError, match=f"sets {setting} to"):
        read_autoencoder(local_files(saved / name))
