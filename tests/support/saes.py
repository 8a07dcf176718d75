"""SAE files as other libraries lay them out, their reconstructions in NumPy, and modules for `loader`."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

WIDTH = 32


def random_weights(width=WIDTH, latents=64, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"W_enc": (width, latents), "b_enc": (latents,), "W_dec": (latents, width), "b_dec": (width,)}
    return {name: (rng.normal(size=shape) / 8).astype(np.float32) for name, shape in shapes.items()}


def save_saelens(folder, weights=None, metadata=(), **settings):
    weights = random_weights() if weights is None else weights
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(weights, Path(folder, "sae_weights.safetensors"))
    about = {"metadata": {"sae_lens_version": "6.0.0", **dict(metadata)}} if metadata is not None else {}
    Path(folder, "cfg.json").write_text(json.dumps({"architecture": "standard", **about, **settings}))
    return str(folder)


def save_sparsify(folder, weights, **settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    named = {"encoder.weight": weights["W_enc"].T.copy(), "encoder.bias": weights["b_enc"]}
    save_file(named | {name: weights[name] for name in ("W_dec", "b_dec")}, Path(folder, "sae.safetensors"))
    Path(folder, "cfg.json").write_text(json.dumps({"d_in": len(weights["b_dec"]), **settings}))
    return str(folder)


def save_identity(folder, width=WIDTH):
    """relu(x) - relu(-x) is x, with no rounding."""
    both = np.concatenate([np.eye(width), -np.eye(width)]).astype(np.float32)
    zeros = {"b_enc": np.zeros(2 * width, np.float32), "b_dec": np.zeros(width, np.float32)}
    return save_saelens(folder, {"W_enc": both.T.copy(), "W_dec": both, **zeros})


def save_lossy(folder, width=WIDTH):
    """It keeps each row's largest few channels."""
    save_identity(folder, width)
    settings = json.loads(Path(folder, "cfg.json").read_text()) | {"architecture": "topk", "k": width // 4}
    Path(folder, "cfg.json").write_text(json.dumps(settings))
    return str(folder)


def latents_of(rows, weights, *, subtract_bias=True, k=None):
    latents = (rows - subtract_bias * weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]
    floor = weights.get("threshold", 0) if k is None else np.sort(latents, axis=-1)[..., -k - 1, None]
    return np.where(latents > np.maximum(floor, 0), latents, 0)


def reconstruction(rows, weights, **options):
    return latents_of(rows, weights, **options) @ weights["W_dec"] + weights["b_dec"]


class Rowwise(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def reversed_channels(scale=1.0):
    return Rowwise(lambda rows: (rows.flip(-1) * scale, "losses"))


def identity():
    return torch.nn.Sequential(Rowwise(lambda rows: rows * 1))


def linear(inputs, outputs):
    return torch.nn.Linear(inputs, outputs)


def batch_centring():
    return Rowwise(lambda rows: rows - rows.mean(0))
