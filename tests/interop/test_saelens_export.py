"""The real SAELens, in the peers' environment, opens the export and trains on it."""

import json
import os
import subprocess

import pytest

import distcap as package
from tests.support.commands import distcap

pytestmark = pytest.mark.interop

SITES = ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "mlp_gate", "mlp_hidden"]

PEER = """
import json, sys
import datasets, torch
from sae_lens import LanguageModelSAERunnerConfig, LanguageModelSAETrainingRunner, LoggingConfig
from sae_lens import TopKTrainingSAEConfig
from sae_lens.load_model import load_model

model_folder, cache, half_cache = sys.argv[1:]
model = load_model("TransformerBridge", model_folder, device="cpu")


def runner(path, hook):
    width = datasets.load_from_disk(path).features[hook].shape[1]
    config = LanguageModelSAERunnerConfig(
        sae=TopKTrainingSAEConfig(d_in=width, d_sae=128, k=16),
        model_name=model_folder, hook_name=hook, context_size=16,
        use_cached_activations=True, cached_activations_path=path,
        training_tokens=200 * 128, train_batch_size_tokens=128, lr=3e-3,
        store_batch_size_prompts=8, n_sequences_in_buffer=32, logger=LoggingConfig(log_to_wandb=False),
    )
    tokens = datasets.load_from_disk(path).select_columns("token_ids").rename_column("token_ids", "tokens")
    return LanguageModelSAETrainingRunner(config, override_dataset=tokens, override_model=model)


def error(path, hook):
    # The cached rows against those that SAELens's own model gives under that name.
    rows, tokens = runner(path, hook).activations_store.get_raw_llm_batch()
    own = model.run_with_cache(tokens.reshape(8, 16))[1][hook].reshape(rows.shape)
    return float((rows - own).norm() / own.norm())


hooks = [name for name in datasets.load_from_disk(cache).column_names if name != "token_ids"]
post = "blocks.1.hook_resid_post"
training = runner(cache, post)
rows, _ = training.activations_store.get_raw_llm_batch()
before = float((training.sae(rows) - rows).square().mean())
after = float((training.run()(rows) - rows).square().mean())
errors = {hook: error(cache, hook) for hook in hooks}
print(json.dumps({"errors": errors, "half": error(half_cache, post), "before": before, "after": after}))
"""


@pytest.fixture(scope="module")
def found(tiny_model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saelens-export")
    package.run(
        {
            "output": folder / "run",
            "model": {"name": tiny_model},
            "data": {"source": corpus},
            "tokens": {"length": 16},
            "capture": {"hooks": [f"{site}.1" for site in SITES]},
        }
    )
    for name, dtype in (("cache", "float32"), ("half", "float16")):
        flags = ["--format", "saelens", "--to", folder / name, "--dtype", dtype]
        assert distcap("export", folder / "run", *flags).returncode == 0
    command = [os.path.abspath(os.environ["DISTCAP_PEERS_PYTHON"]), "-c", PEER, tiny_model, "cache", "half"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    peer = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True, timeout=600)
    assert peer.returncode == 0, peer.stderr[-4000:]
    return json.loads(peer.stdout.splitlines()[-1])


def test_each_column_is_the_tensor_that_saelens_means_by_its_name(found):
    assert len(found["errors"]) == len(SITES)
    assert max(found["errors"].values()) < 1e-4, found["errors"]


def test_saelens_opens_a_float16_export(found):
    assert 0 < found["half"] < 1e-3


def test_saelens_trains_on_the_export(found):
    assert found["after"] < found["before"] / 2
