"""SAELens's names for the sites where its name means the same tensor as ours."""

import re

_THEIRS = {
    "resid_pre": "hook_resid_pre",
    "resid_mid": "hook_resid_mid",
    "resid_post": "hook_resid_post",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "mlp_gate": "mlp.hook_pre",
    "mlp_hidden": "mlp.hook_post",
}
_RESIDUAL = re.compile(r"blocks\.([^.]+)\.hook_(resid_(?:pre|mid|post))")


def our_spelling(name: str) -> str:
    """Users may write SAELens's names for the residual sites. Any other name comes back as it is."""
    match = _RESIDUAL.fullmatch(name)
    return f"{match[2]}.{match[1]}" if match else name


def saelens_name(site: str | None, layer: int | None) -> str | None:
    return f"blocks.{layer}.{_THEIRS[site]}" if site in _THEIRS else None
