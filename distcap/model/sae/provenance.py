"""Works out, from an SAE's settings or its place in a release, which rows it was trained on."""

import re
from pathlib import Path
from typing import NamedTuple

from distcap.model.sae.settings import Settings

_SAELENS_SITE = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|resid_mid|resid_post|attn_out|mlp_out)")
_GEMMA_SCOPE_SITE = re.compile(r"gemma-scope-\w+-\w+-(res|mlp|att)/(?:.*/)?layer_(\d+)/")
_GEMMA_SCOPE_SITES = {"res": "resid_post", "mlp": "mlp_out", "att": "attn_z"}
_SPARSIFY_BLOCK = re.compile(r"(?:layers|h)\.(\d+)")

_CENTRING = "center_writing_weights"
# TransformerLens centres only models with LayerNorm, and passes over the setting for the others.
_LAYER_NORM_MODELS = re.compile("gpt2|pythia")
_RMS_NORM_MODELS = re.compile("gemma|llama|mistral|qwen")
# With these, it rewrites a model's weights in ways that cannot be made up for at one site.
_REWRITES = ("fold_ln", "fold_value_biases", "refactor_factored_attn_matrices")


class Provenance(NamedTuple):
    site: str | None = None
    centred: bool | None = False
    """Whether TransformerLens had taken each row's mean away. None if the file is too old to say."""

    def fits(self, site: str) -> bool:
        return self.site is None or _as_input(self.site) == _as_input(site)


def _as_input(site: str) -> str:
    name, _, layer = site.partition(".")
    return f"resid_pre.{int(layer) + 1}" if name == "resid_post" else site


def gemma_scope_provenance(weights: Path) -> Provenance:
    found = _GEMMA_SCOPE_SITE.search(weights.as_posix())
    return Provenance(f"{_GEMMA_SCOPE_SITES[found[1]]}.{found[2]}" if found else None)


def sparsify_provenance(file: Path) -> Provenance:
    """Its folder is named after the module whose output it was trained on."""
    block = _SPARSIFY_BLOCK.fullmatch(file.parent.name)
    return Provenance(f"resid_post.{block[1]}" if block else None)


def saelens_provenance(about: Settings, is_flat: bool) -> Provenance:
    """It refuses an SAE whose rows cannot be had from the model's own."""
    for key in ("hook_head_index", "hook_point_head_index", "hook_name_out"):
        about.choice(key, None)
    model, model_options = (
        str(about.take("model_name")).lower(),
        about.section("model_from_pretrained_kwargs"),
    )
    for key in _REWRITES:
        model_options.choice(key, False)
    is_earliest = "hook_point" in about
    hook = _SAELENS_SITE.fullmatch(str(about.take("hook_name") or about.take("hook_point")))
    site = f"{hook[2]}.{hook[1]}" if hook else None
    if _RMS_NORM_MODELS.search(model):
        return Provenance(site)
    if _CENTRING in model_options:
        implemented = (False, True) if site is not None and _LAYER_NORM_MODELS.search(model) else (False,)
        return Provenance(site, model_options.choice(_CENTRING, *implemented))
    # Such as jbloom's. Their files are silent, and SAELens's list of pretrained SAEs says they are centred.
    if is_earliest and site is not None and "gpt2" in model:
        return Provenance(site, centred=True)
    return Provenance(site, centred=None if is_flat else False)
