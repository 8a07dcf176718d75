"""Finds what a block adds to the residual, by taking apart the sum that it returns."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from distcap.model.sites.finders.block_flow import CHOICES, MIXING_OPS, BlockFlow, Found
from distcap.model.sites.points import Point
from distcap.model.sites.trace import Call, Value, View

ADDED_SITES = ("attn_out", "mlp_out")
SUMMED_SITES = ("resid_mid", *ADDED_SITES)
NO_SUM = "resid_pre + attn_out + mlp_out is not resid_post there"
_HIDDEN = "no module takes or returns that tensor"


class ResidualSites(NamedTuple):
    sites: dict[str, Found]
    mlp_values: list[Value]
    """The part of the block in which its MLP lies, if it has one."""
    gain: str | None = None
    added: tuple[str, ...] = ()
    """The sites that make up all that the block adds."""


def find_residual(flow: BlockFlow, attention_output: Call | None) -> ResidualSites:
    entry = flow.block.inputs[0].value
    result, gain = _before_gain(flow, flow.block.outputs[0].value)
    terms = _added_to(entry, result) or []
    # Attention and an MLP side by side may be added first. A lone module's own sum is one term.
    if (
        len(terms) == 1
        and _is_sum(terms[0].value)
        and (attention_output or not flow.point_of(terms[0].value, "output"))
    ):
        terms = terms[0].value.inputs
    terms = sorted(terms, key=lambda term: term.value.step)
    mixer = next(
        (term for term in terms if _mixes(flow, term, attention_output, alone=len(terms) == 1)), None
    )
    others = [term for term in terms if term is not mixer]
    if len(terms) == 1:
        lacks = "the block has no MLP" if mixer else "the block has nothing that mixes tokens"
        sites: dict[str, Found] = dict.fromkeys(SUMMED_SITES, lacks)
        only = "attn_out" if mixer else "mlp_out"
        sites[only] = _term_site(flow, terms[0].value, gain)
        return ResidualSites(sites, [] if mixer else flow.values, gain, (only,))
    if mixer is None or not all(_is_own_input(flow, term, others[0]) for term in others[1:]):
        why = "normalises after it adds" if "norm" in result.op else "is of an unusual form"
        sites = dict.fromkeys(SUMMED_SITES, f"the block {why}, so {NO_SUM}")
        return ResidualSites(sites, _after_the_mixer(flow, attention_output))
    mlp, of_mixer = others[0], flow.ancestors([mixer])
    sites = {"resid_mid": _middle(flow, mixer, mlp)}
    if others[1:]:
        sites |= dict.fromkeys(ADDED_SITES, f"the block also adds an input of its own, so {NO_SUM}")
    else:
        sites |= {
            "attn_out": _term_site(flow, mixer.value, gain),
            "mlp_out": _term_site(flow, mlp.value, gain),
        }
        if gain is None and isinstance(middle := sites["resid_mid"], Point):
            sites |= {
                site: point for site, point in _differences(flow, middle).items() if sites[site] == _HIDDEN
            }
    values = [value for value in flow.values if value not in of_mixer and value.step <= mlp.value.step]
    return ResidualSites(sites, values, gain, ADDED_SITES)


def _before_gain(flow: BlockFlow, result: Value) -> tuple[Value, str | None]:
    """A block may end by multiplying its sum by a weight."""
    if result.op == "mul" and len(result.inputs) == 2:
        module, path = flow.block.module, flow.block.path
        for name, weight in chain(module.named_buffers(path, False), module.named_parameters(path, False)):
            if flow.trace.value_of(weight) is result.inputs[1].value:
                return result.inputs[0].value, name
    return result, None


def _mixes(flow: BlockFlow, term: View, attention_output: Call | None, *, alone: bool) -> bool:
    made_of = flow.ancestors([term])
    if attention_output is not None:
        return attention_output.outputs[0].value in made_of
    ops = {value.op for value in made_of if flow.block.spans(value.step)}
    # Experts are batched products too.
    return not ops.isdisjoint(MIXING_OPS) and not (alone and not ops.isdisjoint(CHOICES))


def _is_own_input(flow: BlockFlow, term: View, mlp: View) -> bool:
    """Whether a third term brings in something that the model gives this block, and mixes no tokens."""
    own = flow.ancestors([term]) - flow.ancestors([mlp])
    given = {view.value for view in flow.block.inputs[1:]}
    mixing = any(value.op in MIXING_OPS and flow.block.spans(value.step) for value in own)
    return not own.isdisjoint(given) and not mixing


def _after_the_mixer(flow: BlockFlow, projection: Call | None) -> list[Value]:
    """Where there is no sum to go by, the mixer ends with its output projection."""
    if projection is None:
        routed = min((value.step for value in flow.values if value.op in CHOICES), default=flow.block.end)
        mixed = [value for value in flow.values if value.op in MIXING_OPS and value.step < routed]
        projection = next(filter(None, map(flow.first_projection_of, reversed(mixed))), None)
    if projection is None:
        return []
    of_mixer = flow.ancestors(projection.outputs)
    return [value for value in flow.values if value not in of_mixer]


def _middle(flow: BlockFlow, mixer: View, mlp: View) -> Found:
    entry = flow.block.inputs[0].value
    middle = next((value for value in flow.ancestors([mlp]) if _added_to(entry, value) == [mixer]), None)
    if middle is None:
        return "the block runs attention and the MLP in parallel"
    point = flow.point_of(middle, "input")
    return replace(point, bypassed=True) if point else _HIDDEN


def _is_sum(value: Value) -> bool:
    unscaled = all(constant == 1 for constant in value.constants)
    return value.op == "add" and len(value.inputs) == 2 and unscaled


def _added_to(entry: Value, value: Value) -> list[View] | None:
    """The terms that make `value` out of `entry`. None if it is no such sum."""
    if value is entry:
        return []
    if value.step > entry.step and _is_sum(value):
        for stream, term in (value.inputs, value.inputs[::-1]):
            if (earlier := _added_to(entry, stream.value)) is not None:
                return [*earlier, term]
    return None


def _term_site(flow: BlockFlow, term: Value, gain: str | None) -> Found:
    """As it enters the block's output."""
    if point := flow.point_of(term, "output"):
        return replace(point, gain=gain)
    if term.op == "mul" and len(term.inputs) == 1:
        found = _term_site(flow, term.inputs[0].value, gain)
        if isinstance(found, Point):
            return _scaled(found, float(term.constants[0]))
    if _is_sum(term):  # Such as attention and a state-space model, side by side.
        sides = [_term_site(flow, view.value, gain) for view in term.inputs]
        parts = sorted((part for part in sides if isinstance(part, Point)), key=flow.trace.step_of)
        if len(parts) == 2 and all(len(flow.trace.calls_of[part.module]) == 1 for part in parts):
            return replace(parts[1], plus=(*parts[1].plus, parts[0]))
    return _HIDDEN


def _differences(flow: BlockFlow, middle: Point) -> dict[str, Point]:
    """For terms that no module has: the stream after each, less the stream before."""
    entry, result = Point(flow.block.path, "input"), Point(flow.block.path, "output")
    if any(len(flow.trace.calls_of[point.module]) > 1 for point in (entry, middle)):
        return {}
    return {
        "attn_out": replace(middle, plus=(_scaled(entry, -1),)),
        "mlp_out": replace(result, plus=(_scaled(middle, -1),)),
    }


def _scaled(point: Point, factor: float) -> Point:
    return replace(point, scale=point.scale * factor, plus=tuple(_scaled(p, factor) for p in point.plus))
