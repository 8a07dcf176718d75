"""Finds a block's MLP sites, or its router where the MLP is a mixture of experts."""

from typing import NamedTuple

from distcap.model.sites.finders.block_flow import (
    CHOICES,
    PRODUCTS,
    BlockFlow,
    Found,
    columns_in,
    columns_of,
    is_norm,
)
from distcap.model.sites.points import Point
from distcap.model.sites.trace import Call, Value, upstream

_INNER = ("mlp_gate", "mlp_act", "mlp_up", "mlp_hidden")
_UNUSUAL = "the block has no MLP of the usual form"


class MlpSites(NamedTuple):
    sites: dict[str, Found]
    module: str | None = None
    """A module that is the whole MLP and nothing else, if there is one."""


def find_mlp(flow: BlockFlow, values: list[Value]) -> MlpSites:
    """`values` is the part of the block to look in."""
    sites: dict[str, Found] = dict.fromkeys(("mlp_in", *_INNER), _UNUSUAL)
    sites["router"] = "the block is not a mixture of experts"
    if choice := next((value for value in values if value.op in CHOICES), None):
        return MlpSites(sites | _mixture(flow, choice, values))
    projections = [flow.projections[value] for value in values if value in flow.projections]
    if len(projections) not in (2, 3):
        return _in_the_last_module(flow, values) or MlpSites(sites)
    *ups, down = projections
    entry = ups[0].inputs[0].value
    if set(flow.sources(down.inputs[0])) != set(ups) or ups[-1].inputs[0].value is not entry:
        return _in_the_last_module(flow, values) or MlpSites(sites)
    whole = _enclosing(flow, entry, down.start)
    sites["mlp_in"] = Point((whole or ups[0]).path, "input")
    sites["mlp_hidden"] = Point(down.path, "input")
    alone = whole is not None and len(whole.inputs) == len(whole.outputs) == 1
    return MlpSites(sites | _nonlinearity(flow, ups, down), whole.path if whole and alone else None)


def _in_the_last_module(flow: BlockFlow, values: list[Value]) -> MlpSites | None:
    """Other products may come before the MLP, and one of an unusual form still has an input."""
    products = [value for value in values if value.op in PRODUCTS]
    for first in products[:-1]:
        if (whole := _enclosing(flow, first.inputs[-2].value, products[-1].step)) and whole.spans(first.step):
            inside = [value for value in values if whole.spans(value.step)]
            found = find_mlp(flow, inside if len(inside) < len(values) else [])
            return found._replace(sites=found.sites | {"mlp_in": Point(whole.path, "input")})
    return None


def _enclosing(flow: BlockFlow, entry: Value, step: int) -> Call | None:
    return next((call for call in flow.calls if call.inputs[0].value is entry and call.spans(step)), None)


def _nonlinearity(flow: BlockFlow, ups: list[Call], down: Call) -> dict[str, Found]:
    hidden = down.inputs[0].shape[-1]
    gated = sum(up.outputs[0].shape[-1] for up in ups) != hidden
    sites: dict[str, Found] = {}
    if not gated and len(ups) == 1:
        sites = {"mlp_gate": Point(ups[0].path, "output"), "mlp_up": "its MLP is not gated"}
    for call in flow.calls:
        given, made = call.inputs[0], call.outputs[0]
        gate = flow.projections.get(given.value)
        if gate is None or gate not in ups or made.value is given.value or is_norm(call.module):
            continue
        if given.shape[-1] != hidden or next(call.module.children(), None) is not None:
            continue
        columns = columns_in([given])
        sites |= {"mlp_gate": columns_of(gate, columns), "mlp_act": Point(call.path, "output")}
        others = [Point(up.path, "output") for up in ups if up is not gate]
        if gated:
            rest = set(range(gate.outputs[0].shape[-1])) - columns
            sites["mlp_up"] = others[0] if others else columns_of(gate, rest)
        return sites
    return dict.fromkeys(_INNER[:3], "its MLP's nonlinearity is not a module of its own") | sites


def _mixture(flow: BlockFlow, choice: Value, values: list[Value]) -> dict[str, Found]:
    sites: dict[str, Found] = dict.fromkeys(_INNER, "its MLP is a mixture of experts, and each has its own")
    products = {value for value in values if value.op in PRODUCTS}
    routers = {view.value for view in upstream(choice.inputs, flow.block.start, products)} & products
    unusual = "its router is not of the usual form"
    if len(routers) != 1:
        return sites | {"router": unusual}
    [logits] = routers
    sites["router"] = flow.point_of(logits, "output") or unusual
    last_product = max(value.step for value in products)
    if whole := _enclosing(flow, logits.inputs[-2].value, last_product):
        sites["mlp_in"] = Point(whole.path, "input")
    return sites
