"""An output with an SAE's latents, and those latents through stock webdataset."""

import numpy as np
import pytest

import distcap
from tests.support.jobs import read_samples
from tests.support.saes import random_weights, save_sparsify

LATENTS = 103
DEAD = range(80, LATENTS)
LENGTH = 64


@pytest.fixture(scope="session")
def with_latents(tiny_model, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("latents")
    weights = random_weights(latents=LATENTS)
    weights["W_enc"] *= 100
    weights["b_dec"] *= 0
    weights["b_enc"][DEAD] = -100
    sae = save_sparsify(folder / "sae", weights, k=4)
    distcap.run(
        {
            "output": folder / "run",
            "model": {"name": tiny_model},
            "data": {"source": corpus},
            "tokens": {"length": LENGTH},
            "capture": {
                "hooks": [{"site": "resid_post.1", "sae": sae, "name": "latents"}, "resid_post.0"],
                "positions": "content",
            },
            "shards": {"size": "100kB"},
            "run": {"threads": 1},
        }
    )
    return folder / "run"


def tokens_and_latents(output):
    """For each sample: its tokens, and dense `[tokens, latents]`."""
    found = []
    for sample in read_samples(output):
        latents = np.zeros((len(sample["tokens.npy"]), LATENTS), np.float32)
        latents[sample["positions.npy"][:, None], sample["latents.indices.npy"]] = sample[
            "latents.values.npy"
        ]
        found.append((sample["tokens.npy"], latents))
    return found
