"""The real SAELens trains a sparse autoencoder from `Activations.batches`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import distcap

pytestmark = pytest.mark.interop

TRAIN = """
import json, sys
import distcap, torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

output, hook = sys.argv[1:]
acts, options = distcap.load(output), {"skip_special": True, "normalize": "norm"}
held_out = next(distcap.load(output, "validation").batches(hook, **options))
torch.manual_seed(0)
sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=acts.hooks[hook], d_sae=256, k=8))

def unexplained():
    with torch.no_grad():
        return float((sae(held_out) - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum())

before = unexplained()
config = SAETrainerConfig(total_training_samples=102_400, train_batch_size_samples=256, lr=3e-3, lr_end=3e-4)
trainer = SAETrainer(config, sae, acts.batches(hook, 256, epochs=None, drop_last=True, **options))
trainer.fit()
print(json.dumps({"before": before, "after": unexplained(), "steps": trainer.n_training_steps}))
"""


def test_saelens_trains_from_batches_and_explains_held_out_rows(tiny_model, corpus, tmp_path):
    output, hook = str(tmp_path / "run"), "resid_post.1"
    distcap.run(
        {
            "output": output,
            "model": {"name": str(tiny_model)},
            "data": {"source": str(corpus), "validation_tokens": 256},
            "tokens": {"length": 32},
            "capture": {"hooks": [hook]},
        }
    )
    command = [os.environ["DISTCAP_PEERS_PYTHON"], "-c", TRAIN, output, hook]
    environment = os.environ | {"PYTHONPATH": str(Path(distcap.__file__).parents[1])}
    trained = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert trained.returncode == 0, trained.stderr
    result = json.loads(trained.stdout.splitlines()[-1])
    assert result["steps"] == 400
    assert result["after"] < min(0.25, result["before"] / 2), result
