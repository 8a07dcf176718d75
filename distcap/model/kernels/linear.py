"""On a CPU: linear layers through the faster library. oneDNN packs weights once, and fuses the activation."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from distcap.job.schema import lent_to
from distcap.model.capture.hooked_model import HookedModel, runs_head
from distcap.model.kernels.heap import release_free_blocks
from distcap.model.kernels.patching import has_own_forward, loaded_blocks, patch_forward, watched_points
from distcap.model.kernels.pointwise import activation_kind
from distcap.model.loading.cpu import has_kernels, uses_onednn
from distcap.model.loading.weights import absent
from distcap.model.sites.finders.block_flow import PROJECTIONS
from distcap.model.sites.points import Point

Fusion = tuple[str, str]
"""oneDNN's names for an activation and its variant."""

_FUSIONS = {
    "gelu_tanh": ("gelu", "tanh"),
    "gelu": ("gelu", "none"),
    "silu": ("swish", ""),
    "relu": ("relu", ""),
}
_UNFUSED = ("none", "")
_TYPICAL_ROWS = 1024
_UPCAST_ELEMENTS = 2**22
"""Of a weight at a time. A whole head in float32 can outweigh the rest of a small model."""


def _linear(weight: Tensor, bias: Tensor | None, fusion: Fusion, x: Tensor) -> Tensor:
    product: Tensor = (_opaque_product if torch.compiler.is_compiling() else _product)(
        x, weight, bias, *fusion
    )
    return product


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, variant: str) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)
    return product


# The compiler knows oneDNN's operator, but only with weights that are constants of the graph.
_opaque_product = torch.library.custom_op("distcap::product", _product, mutates_args=())
_opaque_product.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _weight(layer: Any) -> Tensor:
    """`[outputs, inputs]`."""
    return _oriented(layer.weight, isinstance(layer, Conv1D))


def _oriented(weight: Tensor, transposed: bool) -> Tensor:
    return weight.t() if transposed else weight


def _on_weight(product: Callable[..., Tensor], weight: Tensor, transposed: bool, *rest: Any) -> Tensor:
    """A view is taken for each call, since a streamed weight's memory comes and goes."""
    return product(_oriented(weight, transposed), *rest)


def _with_weight(product: Callable[..., Tensor], layer: Any, *rest: Any) -> Callable[[Tensor], Tensor]:
    return partial(_on_weight, product, layer.weight, isinstance(layer, Conv1D), layer.bias, *rest)


def _plain_layers(hooked: HookedModel) -> list[Any]:
    """The linear layers that a pass runs, and whose weights stay on the CPU."""
    # Some, such as Mamba's dt_proj, are never called: the model multiplies by their weights itself.
    trace = hooked.structure.trace if hooked.structure else None
    called = trace.calls_of if trace else {}
    # An expert may just have had no token in the trace. LongCat's router has a layer that is only read.
    traced = trace.calls[0].module.named_parameters() if trace else ()
    read = {key.removesuffix(".weight") for key, w in traced if trace and trace.value_of(w) is not None}
    layers: list[Any] = [
        layer
        for block, module in loaded_blocks(hooked)
        for path, layer in module.named_modules(prefix=block.path)
        if (own := path.removesuffix(".base_layer")) in called
        or (isinstance(block.sites["router"], Point) and own not in read)
    ]
    head = hooked.structure.head if hooked.structure else None
    if head and runs_head(hooked.job, hooked.hooks):
        layers.append(hooked.model.get_submodule(head.path))
    # The exact type: a subclass may be quantised, or do more than the product.
    return [
        layer
        for layer in dict.fromkeys(layers)
        if type(layer) in PROJECTIONS and has_own_forward(layer) and layer.weight.is_cpu
    ]


def _unwatched_activations(hooked: HookedModel) -> dict[nn.Module, nn.Module]:
    """By the projection that feeds each, where no hook needs the tensor between the two."""
    watched, pairs = watched_points(hooked), {}
    for block, _ in loaded_blocks(hooked):
        gate, act = block.sites["mlp_gate"], block.sites["mlp_act"]
        if not (isinstance(gate, Point) and isinstance(act, Point)) or gate.columns is not None:
            continue
        if not {(gate.module, "output"), (act.module, "input")} & watched:
            pairs[hooked.model.get_submodule(gate.module)] = hooked.model.get_submodule(act.module)
    return pairs


@torch.no_grad()
def pack_linear_layers(hooked: HookedModel, undo: ExitStack) -> bool:
    layers = [layer for layer in _plain_layers(hooked) if uses_onednn(layer.weight.dtype)]
    activations = _unwatched_activations(hooked)
    users = Counter(id(weight) for _, weight in hooked.model.named_parameters(remove_duplicate=False))
    shared = {layer for layer in layers if users[id(layer.weight)] > 1}
    if lent_to(hooked.job).module is not None:
        shared = set(layers)  # With the caller.
    for layer in layers:
        fusion = _UNFUSED
        if layer in activations and (kind := activation_kind(activations[layer])):
            fusion = _FUSIONS[kind]
            patch_forward(undo, activations[layer], lambda x: x)
        # Packed, a weight that the embedding shares would be held twice. The compiler takes no packed one.
        if layer in shared or hooked.job.run.compile:
            forward = _with_weight(_linear, layer, fusion)
        elif hooked.streamed and hooked.streamed.streams(layer.weight):
            packed = hooked.streamed.replace(layer.weight, partial(_pack, layer), undo)
            forward = partial(_streamed_linear, packed, layer.bias, fusion)
        else:
            forward = partial(_linear, _packed(layer, undo), layer.bias, fusion)
        patch_forward(undo, layer, forward)
    return bool(layers)


def _streamed_linear(packed: Callable[[], Tensor], bias: Tensor | None, fusion: Fusion, x: Tensor) -> Tensor:
    return _linear(packed(), bias, fusion, x)


def _pack(layer: Any) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(_weight(layer).contiguous(), _TYPICAL_ROWS)
    return packed


def _packed(layer: Any, undo: ExitStack) -> Tensor:
    """It takes the weight's place. Code that reads that behind the layer's back meets NaN in the trial."""
    packed = _pack(layer)

    def unpack() -> None:
        dense = packed.to_dense()
        dense = dense.t().contiguous() if isinstance(layer, Conv1D) else dense
        layer.weight = nn.Parameter(dense, requires_grad=False)
        release_free_blocks()

    undo.callback(unpack)
    layer.weight = absent(layer.weight, layer.weight.device)
    release_free_blocks()
    return packed


def multiply_in_float32(hooked: HookedModel, undo: ExitStack) -> bool:
    """Without 16-bit kernels, as before AVX-512, torch's own products are many times slower."""
    halves = (torch.float16, torch.bfloat16)
    layers = [layer for layer in _plain_layers(hooked) if layer.weight.dtype in halves]
    slow = [layer for layer in layers if not has_kernels(layer.weight.dtype)]
    for layer in slow:
        by_onednn = uses_onednn(torch.float32)
        patch_forward(undo, layer, _with_weight(_float32_linear, layer, by_onednn))
    return bool(slow)


def _float32_linear(weight: Tensor, bias: Tensor | None, by_onednn: bool, x: Tensor) -> Tensor:
    # Converted anew for each batch, so that the model takes no more memory.
    wide, product = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(1, _UPCAST_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        operands = weight[part].float(), None if bias is None else bias[part].float()
        product[..., part] = (
            _linear(*operands, _UNFUSED, wide) if by_onednn else functional.linear(wide, *operands)
        )
    return product
