"""On a CPU: linear layers through oneDNN, with weights packed once and the activation fused in."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from distcap.model.sites.block_flow import PROJECTIONS
from distcap.model.sites.points import Point
from distcap.model.sites.structure import HEAD_SITES
from distcap.model.subject import Subject
from distcap.model.tuning.patching import is_free, loaded_blocks, patch
from distcap.model.tuning.pointwise import activation_kind

_FUSIONS = {
    "gelu_tanh": ("gelu", "tanh"),
    "gelu": ("gelu", "none"),
    "silu": ("swish", ""),
    "relu": ("relu", ""),
}
_UNFUSED = ("none", "")
_TYPICAL_ROWS = 1024


def _linear(packed: Tensor, bias: Tensor | None, fusion: tuple[str, str], x: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, fusion[0], [], fusion[1])
    return product


def has_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def _is_plain(module: Any) -> bool:
    # The exact type: a subclass may be quantised, or do more than the product.
    return type(module) in PROJECTIONS and is_free(module) and module.weight.is_cpu


def _can_pack(module: Any) -> bool:
    return _is_plain(module) and has_kernels(module.weight.dtype)


@torch.no_grad()
def pack_linear_layers(subject: Subject, undo: ExitStack) -> bool:
    hooked = {(hook.point.module, hook.point.side) for hook in subject.hooks.values()}
    if subject.splice:
        hooked.add((subject.splice.point.module, subject.splice.point.side))
    packed = False
    for block, module in loaded_blocks(subject):
        fusions = {}
        gate, act = block.sites["mlp_gate"], block.sites["mlp_act"]
        if isinstance(gate, Point) and isinstance(act, Point) and gate.columns is None:
            projection, activation = (subject.model.get_submodule(p.module) for p in (gate, act))
            watched = {(gate.module, "output"), (act.module, "input")} & hooked
            if not watched and _can_pack(projection) and (kind := activation_kind(activation)):
                fusions[projection] = _FUSIONS[kind]
                patch(undo, activation, "forward", lambda x: x)
        for layer in filter(_can_pack, module.modules()):
            _pack(layer, fusions.get(layer, _UNFUSED), undo, free_weight=True)
            packed = True
    if (
        packed
        and subject.structure
        and subject.structure.head
        and any(hook.site in HEAD_SITES for hook in subject.hooks.values())
    ):
        head = subject.model.get_submodule(subject.structure.head.path)
        if _can_pack(head):
            _pack(head, _UNFUSED, undo, free_weight=False)  # The embedding may share it.
    return packed


def _pack(layer: Any, fusion: tuple[str, str], undo: ExitStack, *, free_weight: bool) -> None:
    transposed = isinstance(layer, Conv1D)
    weight = layer.weight.t() if transposed else layer.weight
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    patch(undo, layer, "forward", partial(_linear, packed, layer.bias, fusion))
    if not free_weight:
        return

    def unpack() -> None:
        dense = packed.to_dense()
        layer.weight = nn.Parameter(dense.t().contiguous() if transposed else dense, requires_grad=False)

    # The weight is held once. Code that reads it behind the layer's back meets NaN, and fails the trial.
    undo.callback(unpack)
    layer.weight = nn.Parameter(
        weight.new_full((), torch.nan).expand(layer.weight.shape), requires_grad=False
    )


def widen_products(subject: Subject, undo: ExitStack) -> bool:
    """Without 16-bit kernels, as before AVX-512, torch's own products are many times slower."""
    if not has_kernels(torch.float32):
        return False
    layers: list[Any] = [layer for _, block in loaded_blocks(subject) for layer in block.modules()]
    slow = [layer for layer in layers if _is_plain(layer) and not has_kernels(layer.weight.dtype)]
    for layer in slow:
        patch(undo, layer, "forward", partial(_widened, layer))
    return bool(slow)


def _widened(layer: Any, x: Tensor) -> Tensor:
    # Widened anew for each batch, so that the model takes no more memory.
    weight = layer.weight.float().t() if isinstance(layer, Conv1D) else layer.weight.float()
    bias = None if layer.bias is None else layer.bias.float()
    return _linear(weight, bias, _UNFUSED, x.float()).to(x.dtype)
