"""The real SAELens trains a sparse autoencoder from `Activations.batches`, and from `distcap.stream`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import distcap
from tests.support.jobs import make_texts, write_jsonl

pytestmark = pytest.mark.interop

HOOK = "resid_post.1"
FROM_BATCHES = """
output, hook = sys.argv[1:]
options = {"skip_special": True, "normalize": "norm"}
held_out = next(distcap.load(output, "validation").batches(hook, **options))
rows = distcap.load(output).batches(hook, 256, epochs=None, drop_last=True, **options)
"""
FROM_A_STREAM = """
job, texts = map(json.loads, sys.argv[1:])
hook, cut = job["capture"]["hooks"], {"mode": "pack", "length": 32}
acts = distcap.capture(job["model"]["name"], texts, hook, tokens=cut)
held_out = next(acts.batches(hook, skip_special=True))
rows = distcap.stream(job, 256, buffer="5MB", skip_special=True, steps=400)
"""
TRAIN = """
import json, sys
import distcap, torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
ROWS
torch.manual_seed(0)
sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=held_out.shape[1], d_sae=256, k=8))

def unexplained():
    with torch.no_grad():
        return float((sae(held_out) - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum())

before = unexplained()
config = SAETrainerConfig(total_training_samples=102_400, train_batch_size_samples=256, lr=3e-3, lr_end=3e-4)
trainer = SAETrainer(config, sae, rows)
trainer.fit()
print(json.dumps({"before": before, "after": unexplained(), "steps": trainer.n_training_steps}))
"""


def assert_trains(rows, *arguments):
    command = [os.environ["DISTCAP_PEERS_PYTHON"], "-c", TRAIN.replace("ROWS", rows), *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(distcap.__file__).parents[1])}
    trained = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert trained.returncode == 0, trained.stderr
    result = json.loads(trained.stdout.splitlines()[-1])
    assert result["steps"] == 400
    assert result["after"] < min(0.25, result["before"] / 2), result


def job_on(model, **data):
    return {"model": {"name": str(model)}, "data": data, "tokens": {"length": 32}, "capture": {"hooks": HOOK}}


def test_saelens_trains_from_batches_and_explains_held_out_rows(tiny_model, corpus, tmp_path):
    output = str(tmp_path / "run")
    distcap.run(job_on(tiny_model, source=str(corpus), validation_tokens=256) | {"output": output})
    assert_trains(FROM_BATCHES, output, HOOK)


def test_saelens_trains_from_a_stream_and_explains_held_out_rows(tiny_model, tmp_path):
    job = job_on(tiny_model, source=str(write_jsonl(tmp_path / "notes.jsonl", make_texts(5000))))
    assert_trains(FROM_A_STREAM, json.dumps(job), json.dumps(make_texts(20, seed=1)))
