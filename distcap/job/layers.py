"""The layers after a site's name, as jobs and readers write them: `6`, `-1`, `0-3`, `*` or `0,2,4-6`."""

import re
from typing import NamedTuple

_SPAN = re.compile(r"(?P<all>\*)|(?P<one>-?\d{1,9})|(?P<first>\d{1,9})-(?P<last>\d{1,9})")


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
