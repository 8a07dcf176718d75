"""Finds what a block adds to the residual, by taking apart the sum that it returns."""

from dataclasses import replace

from distcap.model.sites.block_flow import BlockFlow, Found
from distcap.model.sites.trace import Call, Value, View

SUMMED_SITES = ("resid_mid", "attn_out", "mlp_out")
NO_SUM = "resid_pre + attn_out + mlp_out is not resid_post there"
_HIDDEN = "no module takes or returns that tensor"


def find_residual(flow: BlockFlow, attention_output: Call | None) -> dict[str, Found]:
    entry, result = flow.block.inputs[0].value, flow.block.outputs[0].value
    terms = _added_to(entry, result) or []
    if len(terms) == 1 and _is_sum(terms[0].value):
        terms = terms[0].value.inputs
    from_attention = [term for term in terms if list(flow.sources(term)) == [attention_output]]
    if len(terms) != 2 or not from_attention:
        why = (
            "the block normalises after it adds" if "norm" in result.op else "the block is of an unusual form"
        )
        return dict.fromkeys(SUMMED_SITES, f"{why}, so {NO_SUM}")
    # Experts may be plain weights and no projections; the MLP's term then seems to come from attention too.
    attention = min(from_attention, key=lambda term: term.value.step)
    mlp = terms[1] if attention is terms[0] else terms[0]
    sites = {"attn_out": _term_site(flow, attention.value), "mlp_out": _term_site(flow, mlp.value)}
    middle = next((value for value in flow.ancestors([mlp]) if _added_to(entry, value) == [attention]), None)
    if middle is None:
        return sites | {"resid_mid": "the block runs attention and the MLP in parallel"}
    point = flow.point_of(middle, "input")
    return sites | {"resid_mid": replace(point, bypassed=True) if point else _HIDDEN}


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


def _term_site(flow: BlockFlow, term: Value) -> Found:
    if point := flow.point_of(term, "output"):
        return point
    if (
        term.op == "mul"
        and len(term.inputs) == 1
        and (point := flow.point_of(term.inputs[0].value, "output"))
    ):
        return replace(point, scale=float(term.constants[0]))
    return _HIDDEN
