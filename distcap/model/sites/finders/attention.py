"""Finds a block's attention sites, from the operands of its two products."""

from itertools import combinations
from typing import NamedTuple

from distcap.model.sites.finders.block_flow import CHOICES, BlockFlow, Found, columns_in, columns_of
from distcap.model.sites.points import Point
from distcap.model.sites.trace import Call, Value, View, upstream

_OPERANDS = ("attn_q", "attn_k", "attn_v")


class AttentionSites(NamedTuple):
    sites: dict[str, Found]
    projection: Call | None
    """The output projection."""


def find_attention(flow: BlockFlow) -> AttentionSites:
    operands, mixed = _product(flow)
    projection = flow.first_projection_of(mixed)
    if projection is None:
        reason = "the block has no attention of the usual form"
        return AttentionSites(dict.fromkeys((*_OPERANDS, "attn_z"), reason), None)
    return AttentionSites(
        _operand_sites(flow, operands) | {"attn_z": Point(projection.path, "input")}, projection
    )


def _product(flow: BlockFlow) -> tuple[list[View], Value | None]:
    """Queries, keys and values as attention takes them, and what it gives."""
    for value in flow.values:
        if "scaled_dot_product" in value.op:
            return value.inputs[:3], value
    products = [value for value in flow.values if value.op in ("bmm", "baddbmm")]
    # Sparse attention has an indexer with queries and keys of its own, which only choose the tokens.
    choices = {value for value in flow.values if value.op in CHOICES}
    for scores, mixed in combinations(products, 2):
        weights = {view.value for view in upstream(mixed.inputs[-2:-1], flow.block.start, until=choices)}
        if scores in weights and any("softmax" in value.op and value.step > scores.step for value in weights):
            return [*scores.inputs[-2:], mixed.inputs[-1]], mixed
    return [], None


def _operand_sites(flow: BlockFlow, operands: list[View]) -> dict[str, Found]:
    parts = []
    for operand in operands:
        sources = flow.sources(operand)
        if len(sources) != 1:
            return dict.fromkeys(
                _OPERANDS, "its queries, keys and values do not each come from one projection"
            )
        [(projection, views)] = sources.items()
        parts.append((projection, columns_in(views)))
    if any(one is other and ours & theirs for (one, ours), (other, theirs) in combinations(parts, 2)):
        return dict.fromkeys(
            _OPERANDS, "its queries, keys and values cannot be told apart in their projection"
        )
    return {site: columns_of(*part) for site, part in zip(_OPERANDS, parts, strict=True)}
