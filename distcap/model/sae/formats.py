"""Reads the files that SAELens, sparsify and Gemma Scope save, without their libraries.

Those libraries pin their own torch and transformers, and an SAE's forward pass is a few lines.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from distcap.errors import DistcapError, reported_under
from distcap.model.sae.autoencoder import Autoencoder, Scaling
from distcap.model.sae.provenance import gemma_scope_provenance, saelens_provenance, sparsify_provenance
from distcap.model.sae.settings import Settings
from distcap.model.sae.weights import Weights

SPLICE_KEY = "model.splice.sae"
SETTINGS_FILE = "cfg.json"
SAELENS_FILE = "sae_weights.safetensors"
SPARSIFY_FILE = "sae.safetensors"
GEMMA_SCOPE_FILE = "params.npz"

# Settings that leave a trained SAE's reconstruction as it is.
_SAELENS_HARMLESS = """
    d_in d_sae dtype device decoder_init_norm l1_coefficient lp_norm l1_warm_up_steps l0_coefficient
    l0_warm_up_steps target_l0 pre_act_loss_coefficient aux_loss_coefficient use_sparse_activations
    jumprelu_init_threshold jumprelu_bandwidth jumprelu_sparsity_loss_mode jumprelu_tanh_scale
    jumprelu_ste_to_input
"""
_SPARSIFY_HARMLESS = "d_in num_latents expansion_factor normalize_decoder multi_topk"


def read_autoencoder(
    files: Sequence[Path], *, shapes_only: bool = False, key: str = SPLICE_KEY
) -> Autoencoder:
    """`files` are the weights, then any settings. `shapes_only` makes every check but reads no weights."""
    with reported_under(key):
        weights = Weights(files[0], shapes_only=shapes_only)
        if files[0].suffix == ".npz":
            sae = _gemma_scope(files[0], weights)
        elif files[0].name == SAELENS_FILE:
            sae = _saelens(Settings.read(files[1]), weights)
        else:
            sae = _sparsify(Settings.read(files[1]), weights)
        weights.require_all_taken()
    return sae


def _gemma_scope(path: Path, weights: Weights) -> Autoencoder:
    # These hold the same five arrays as the SAEs, and only their place in the release tells them apart.
    if kind := re.search(r"gemma-scope.*(transcoders|/embedding/)", path.as_posix()):
        raise DistcapError(
            f"{path} is in Gemma Scope's {kind[1].strip('/')} set, whose output is not a "
            "reconstruction of a site's rows. Choose an SAE, or splice this in with model.splice.loader."
        )
    width, latents = weights.matrix_shape("W_enc")
    return Autoencoder(
        weights.take("W_enc", width, latents),
        weights.take("b_enc", latents),
        weights.take("W_dec", latents, width),
        weights.take("b_dec", width),
        threshold=weights.take("threshold", latents),
        subtract_bias=False,
        provenance=gemma_scope_provenance(path),
    )


def _sparsify(settings: Settings, weights: Weights) -> Autoencoder:
    settings.choice("activation", "topk")
    for key in ("transcode", "skip_connection", "signed"):
        settings.choice(key, False)
    latents, width = weights.matrix_shape("encoder.weight")
    k = settings.count("k", latents)
    settings.require_all_taken(_SPARSIFY_HARMLESS.split())
    return Autoencoder(
        weights.take("encoder.weight", latents, width).T,
        weights.take("encoder.bias", latents),
        weights.take("W_dec", latents, width),
        weights.take("b_dec", width),
        k=k,
        subtract_bias=True,
        provenance=sparsify_provenance(settings.path),
    )


def _saelens(settings: Settings, weights: Weights) -> Autoencoder:
    # Before version 6, the file was one flat list that also held every setting of the training run.
    is_flat = "metadata" not in settings
    architecture = settings.choice("architecture", "standard", "jumprelu", "topk")
    provenance = saelens_provenance(settings if is_flat else settings.section("metadata"), is_flat)
    width, latents = weights.matrix_shape("W_enc")
    if is_flat:
        k = _flat_k(settings, architecture, latents)
    else:
        k = settings.count("k", latents) if architecture == "topk" else None
    scaling: Any = settings.choice("normalize_activations", *get_args(Scaling), False) or "none"
    subtract_bias = settings.choice("apply_b_dec_to_input", True, False)
    unit_decoder = k is not None and settings.choice("rescale_acts_by_decoder_norm", False, True)
    settings.choice("reshape_activations", "none", "hook_z")  # Our attn_z has its heads side by side already.
    if not is_flat:
        settings.require_all_taken(_SAELENS_HARMLESS.split())
    if "scaling_factor" in weights and (weights.take_values("scaling_factor", latents) != 1).any():
        raise settings.refusal("finetuning_scaling_factor", True)
    encoder, encoder_bias = weights.take("W_enc", width, latents), weights.take("b_enc", latents)
    decoder = weights.take("W_dec", latents, width)
    if unit_decoder:
        norms = decoder.norm(dim=1)
        encoder, encoder_bias = encoder * norms, encoder_bias * norms
        decoder = decoder / norms.masked_fill(norms == 0, 1)[:, None]
    return Autoencoder(
        encoder,
        encoder_bias,
        decoder,
        weights.take("b_dec", width),
        threshold=weights.take("threshold", latents) if architecture == "jumprelu" else None,
        k=k,
        subtract_bias=subtract_bias,
        scaling=scaling,
        provenance=provenance,
    )


def _flat_k(settings: Settings, architecture: str, latents: int) -> int | None:
    names = [settings.choice(key, "relu", "topk") for key in ("activation_fn", "activation_fn_str")]
    if "topk" not in (architecture, *names):
        return None
    return (settings if "k" in settings else settings.section("activation_fn_kwargs")).count("k", latents)
