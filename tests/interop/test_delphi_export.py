"""The real delphi, in the peers' environment, builds its examples from the export."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.commands import distcap
from tests.support.latents import LATENTS, LENGTH, tokens_and_latents

pytestmark = pytest.mark.interop

PEER = """
import json, sys
import torch
from delphi.config import ConstructorConfig, SamplerConfig
from delphi.latents import LatentDataset

def strongest(latents):
    sampler = SamplerConfig(n_examples_train=1, n_examples_test=1, n_quantiles=1, train_type="top")
    constructor = ConstructorConfig(min_examples=1, n_non_activating=0)
    return {
        record.latent.latent_index: {
            "tokens": record.examples[0].tokens.tolist(),
            "activations": record.examples[0].activations.tolist(),
            "rate": record.per_token_frequency,
        }
        for record in LatentDataset(sys.argv[1], sampler, constructor, latents=latents)
    }

print(json.dumps([strongest(None), strongest({"latents": torch.arange(50, int(sys.argv[2]))})]))
"""


def test_delphi_finds_each_latents_strongest_context(with_latents, tmp_path):
    assert distcap("export", with_latents, "--format", "delphi", "--to", tmp_path).returncode == 0
    command = [os.environ["DISTCAP_PEERS_PYTHON"], "-c", PEER, str(tmp_path / "latents"), str(LATENTS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    every, selected = json.loads(done.stdout.splitlines()[-1])
    full = [sample for sample in tokens_and_latents(with_latents) if len(sample[0]) == LENGTH]
    tokens, latents = map(np.stack, zip(*full, strict=True))
    tokens, latents = tokens.reshape(-1, 32), latents.astype(np.float16).reshape(-1, 32, LATENTS)
    assert sorted(map(int, every)) == np.flatnonzero(latents.any((0, 1))).tolist()
    assert selected == {latent: record for latent, record in every.items() if int(latent) >= 50} != {}
    for latent, record in every.items():
        values = latents[..., int(latent)]
        best = np.flatnonzero(values.max(1) == values.max())
        assert (record["tokens"], record["activations"]) in [
            (tokens[i].tolist(), values[i].tolist()) for i in best
        ]
        assert record["rate"] == pytest.approx((values > 0).mean())
