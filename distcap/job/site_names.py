"""How sites are spelt: layers such as `6`, `-1`, `0-3`, `*` or `0,2,4-6`, and the names of SAELens."""

import re
from typing import NamedTuple

_SPAN = re.compile(r"(?P<all>\*)|(?P<one>-?\d{1,9})|(?P<first>\d{1,9})-(?P<last>\d{1,9})")
# Only the sites where SAELens's name means the same tensor as ours.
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


class LayerSpan(NamedTuple):
    """Both ends are included, and a negative one counts from the last block."""

    first: int
    last: int

    @property
    def is_backwards(self) -> bool:
        return 0 <= self.last < self.first


def layer_spans(text: str) -> list[LayerSpan] | None:
    """None if the text is not layers."""
    spans = []
    for item in text.split(","):
        if not (match := _SPAN.fullmatch(item.strip())):
            return None
        ends = (0, -1) if match["all"] else (match["one"] or match["first"], match["one"] or match["last"])
        spans.append(LayerSpan(*map(int, ends)))
    return spans


def names_several(text: str) -> bool:
    """By its form, however many layers there turn out to be."""
    return bool(re.search(r"[*,]|\d-", text))


def continues_layers(site: object, item: object) -> bool:
    """Within brackets or braces YAML cuts `resid_post.0,2,4` at its commas. Is `item` such a piece?"""
    return (
        isinstance(site, str)
        and isinstance(item, str)
        and layer_spans(f"{site.partition('.')[2]},{item}") is not None
    )


def our_spelling(name: str) -> str:
    """Users may write SAELens's names for the residual sites. Any other name comes back as it is."""
    match = _RESIDUAL.fullmatch(name)
    return f"{match[2]}.{match[1]}" if match else name


def saelens_name(site: str | None, layer: int | None) -> str | None:
    return f"blocks.{layer}.{_THEIRS[site]}" if site in _THEIRS else None
