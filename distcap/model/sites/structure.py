"""A model's blocks and sites, found from a pass over a small, blank batch. The weights need not be there."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from distcap.errors import DistcapError
from distcap.model.sites.finders.attention import find_attention
from distcap.model.sites.finders.block_flow import MIXING_OPS, PROJECTIONS, BlockFlow, Found, is_norm
from distcap.model.sites.finders.blocks import BlockCall, find_blocks, rows_in_blocks
from distcap.model.sites.finders.mlp import find_mlp
from distcap.model.sites.finders.residual import ADDED_SITES, NO_SUM, find_residual
from distcap.model.sites.forward import call_model, model_failure
from distcap.model.sites.meta_dispatch import run_without_scores
from distcap.model.sites.modalities import MEDIA_INPUT, Shape
from distcap.model.sites.points import Point, is_within
from distcap.model.sites.quantised import last_weights_holder, quantisation_of
from distcap.model.sites.trace import TRACED_SHAPE, Trace, View

BLOCK_SITES = (
    *("resid_pre", "attn_q", "attn_k", "attn_v", "attn_z", "attn_out", "resid_mid", "mlp_in"),
    *("mlp_gate", "mlp_act", "mlp_up", "mlp_hidden", "router", "mlp_out", "resid_post"),
)
PREDICTION_SITES = ("loss", "logits")
MODEL_SITES = ("final_norm", *PREDICTION_SITES)
SPLICE_SITES = ("base_loss", "kl", "ablated_loss")
"""With a splice, a model that has `loss` has these too. With edits alone, it has the first two."""
HEAD_SITES = (*PREDICTION_SITES, *SPLICE_SITES)

_NAMED_CAUSAL = ("cpmant", "xlnet")
"""Their classes are named as causal ones are, but in a plain pass every token sees all the others."""


class Block(NamedTuple):
    path: str
    sites: dict[str, Found]
    mlp: str | None
    """The module that is the whole MLP, if one is, and nothing after it in the block mixes tokens."""
    entry: Point
    summed: dict[str, Point]
    """The terms as they enter the block's output, and last their sum. Empty where some have no site."""


class Head(NamedTuple):
    path: str
    vocabulary: int
    finish: tuple[tuple[str, tuple[float, ...]], ...]
    """What the model does to the head's output, such as a soft cap: operations of `torch`, with constants."""


@dataclass(frozen=True)
class Structure:
    trace: Trace
    blocks: list[Block]
    sites: dict[str, Found]
    """Those without a layer."""
    head: Head | None

    def width(self, point: Point) -> int | None:
        """None unless the point has one row a token."""
        if point.columns is not None:
            return len(point.columns)
        shape = self.trace.view_at(point).shape
        if point.channels_first:
            shape = (*shape[:1], *shape[2:], *shape[1:2])
        if axis := point.first_axis_to:
            shape = (*shape[1 : axis + 1], shape[0], *shape[axis + 1 :])
        if len(shape) > 2 and shape[:2] == self.trace.rows:
            return math.prod(shape[2:])
        return shape[1] if len(shape) == 2 and shape[0] == math.prod(self.trace.rows) else None

    def site_width(self, site: str | None, point: Point) -> int | None:
        if self.head and site in HEAD_SITES:
            return self.head.vocabulary if site == "logits" else 1
        return self.width(point)

    def unneeded(self, points: Iterable[Point], *, with_head: bool) -> list[str]:
        """The modules whose weights a pass that stops at the last of these points never uses."""
        points = list(points)
        stop = max(map(self.trace.step_of, points))
        if with_head and self.head:
            stop = max(stop, self.trace.calls_of[self.head.path][0].end)
        needed = {call.path for call in self.trace.calls if call.start < stop}
        model = self.trace.calls[0].module
        if quantisation_of(model):
            needed.add(last_weights_holder(model, self.sites["final_norm"]))
        # A block is kept or left whole: which of its experts run depends on the tokens.
        blocks = {block.path for block in self.blocks}

        def search(path: str, module: nn.Module) -> Iterator[str]:
            weights = list(module.parameters())
            runs = any(is_within(other, path) for other in needed)
            holds_point = any(is_within(p.module, path) and p.module != path for p in points)
            if not runs and not holds_point and all(self.trace.first_use(w) > stop for w in weights):
                yield from [path] if weights else []
            elif path not in blocks:
                for name, child in module.named_children():
                    yield from search(f"{path}.{name}".lstrip("."), child)

        return list(search("", model))


def find_structure(model: nn.Module, name: str, media: Shape | None = None) -> Structure:
    """`media` is the shape of one image or clip, for a model that takes those."""
    trace = _trace_tokens(model, name) if media is None else _trace_media(model, name, media)
    calls = find_blocks(trace, model) if trace.rows else []
    head = _head(trace, model) if media is None else None
    predictions = Point(head.path, "input") if head else "it is not a causal language model with a plain head"
    sites = {"final_norm": _final_norm(trace, calls), **dict.fromkeys(PREDICTION_SITES, predictions)}
    return Structure(trace, [_block(trace, call) for call in calls], sites, head)


def _trace_tokens(model: nn.Module, name: str) -> Trace:
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), "cpu")
    tokens = torch.zeros(TRACED_SHAPE, dtype=torch.long, device=device)
    try:
        return Trace.of(model, lambda: call_model(model, {"input_ids": tokens}))
    except Exception as error:
        advice = "If its input is not tokens, set data.kind=arrays."
        raise DistcapError(f"{model_failure(name, 'a batch of token ids', error)} {advice}") from error


def _trace_media(model: nn.Module, name: str, shape: Shape) -> Trace:
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    blank = weight.new_zeros(TRACED_SHAPE[0], *shape, device="cpu" if weight.is_meta else None)
    try:
        trace = Trace.of(model, lambda: call_model(model, {MEDIA_INPUT: blank}), run_without_scores)
    except Exception as error:
        advice = "A model that needs more than that one tensor must be wrapped by a model.loader."
        raise DistcapError(
            f"{model_failure(name, f'inputs of shape {list(shape)}', error)} {advice}"
        ) from error
    trace.rows = rows_in_blocks(trace, model) or ()
    return trace


def is_causal(model: nn.Module) -> bool:
    """Whether the model says that no token sees a later one."""
    claims = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    config = getattr(model, "config", None)
    if not getattr(config, "is_causal", True) or getattr(config, "model_type", "") in _NAMED_CAUSAL:
        return False
    return any(claims) if claims else type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def _block(trace: Trace, block: BlockCall) -> Block:
    flow = BlockFlow(trace, block.call)
    attention = find_attention(flow)
    residual = find_residual(flow, attention.projection)
    mlp = find_mlp(flow, residual.mlp_values)
    inner = attention.sites | mlp.sites | residual.sites
    if block.exit.side == "input":
        inner |= dict.fromkeys(ADDED_SITES, f"the model changes the stream after the block, so {NO_SUM}")
    sites = {site: flow.in_this_call(found) for site, found in inner.items()}
    sites |= {"resid_pre": block.entry, "resid_post": block.exit}
    added = {site: point for site in residual.added if isinstance(point := sites[site], Point)}
    summed = {"resid_pre": replace(block.entry, gain=residual.gain), **added, "resid_post": block.exit}
    whole = added and len(added) == len(residual.added)
    ordered = {site: sites[site] for site in BLOCK_SITES}
    return Block(block.call.path, ordered, _own_mlp(flow, mlp.module), block.entry, summed if whole else {})


def _own_mlp(flow: BlockFlow, path: str | None) -> str | None:
    calls = flow.trace.calls_of[path] if path else []
    if len(calls) != 1 or any(v.op in MIXING_OPS and v.step > calls[0].start for v in flow.values):
        return None
    return path


def _final_norm(trace: Trace, blocks: list[BlockCall]) -> Found:
    for call in trace.calls if blocks else []:
        follows = call.start > blocks[-1].call.end and len(trace.calls_of[call.path]) == 1
        if follows and is_norm(call.module) and call.inputs[0].value is trace.view_at(blocks[-1].exit).value:
            if call.inputs[0].shape[:-1] == trace.rows[:1]:
                return f"its last norm takes the class token alone, so hook {{module: {call.path}}}"
            return Point(call.path, "output")
    return "no norm follows its last block"


def _head(trace: Trace, model: nn.Module) -> Head | None:
    outputs = trace.calls[0].outputs
    if not outputs or not is_causal(model):
        return None
    head = getattr(model, "get_output_embeddings", lambda: None)()
    calls = [call for call in trace.calls if call.module is head]
    if len(calls) != 1 or not isinstance(head, PROJECTIONS):
        return None
    logits: View = outputs[0]
    finish = []
    while logits.value is not calls[0].outputs[0].value:
        if logits.value.op not in ("mul", "div", "tanh") or len(logits.value.inputs) != 1:
            return None
        finish.append((logits.value.op, logits.value.constants))
        logits = logits.value.inputs[0]
    return Head(calls[0].path, logits.shape[-1], tuple(reversed(finish))) if logits.whole else None
