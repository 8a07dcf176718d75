"""On a CPU: causal attention in bands of queries, each of which meets only the keys up to its own end.

torch's CPU kernel takes keys 512 at a time, so at the usual lengths it computes the masked half as well.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from distcap.model.cpu import has_kernels
from distcap.model.subject import Subject
from distcap.model.tuning.patching import loaded_blocks

BAND = 64
_LARGEST_SCORE = 32

Attend = Callable[[int, int, Tensor], Tensor]
"""Gives the output of the queries from a start to an end, under their mask."""


def _banded(
    plain: Any,
    ours: set[nn.Module],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    length = q.shape[2]  # [sequences, heads, length, head width]
    mask = args[0] if args else kwargs.get("attention_mask")
    extras = (
        mask,
        *args[1:],
        *(kwargs.get(key) for key in ("position_bias", "softcap", "s_aux", "is_causal")),
    )
    if module not in ours or not q.is_cpu or k.shape[2] != length or any(x is not None for x in extras):
        return plain(module, q, k, v, *args, **kwargs)
    # Short sequences, such as the trial's, are cut in two: the trial must see what the job will run.
    band = min(BAND, -(-length // 2))
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    attend = _fastest_way(q, k)(q, k, v, scale)
    future = torch.full((band, length + band), -torch.inf, dtype=q.dtype).triu_(length + 1)
    # Heads that share their keys are kept together: [sequences, length, key heads, sharers, head width].
    mixed = q.new_empty(len(q), length, k.shape[1], q.shape[1] // k.shape[1], v.shape[-1])
    for start in range(0, length, band):
        end = min(start + band, length)
        mixed[:, start:end] = attend(start, end, future[: end - start, length - start : length - start + end])
    return mixed.flatten(2, 3), None


def _fastest_way(q: Tensor, k: Tensor) -> Callable[[Tensor, Tensor, Tensor, float], Attend]:
    if q.dtype == torch.bfloat16 and has_kernels(q.dtype):
        return _by_products
    # oneDNN compiles a kernel for each shape, which does not pay where every batch has another length.
    recurs, shares_keys = q.shape[2] % BAND == 0, q.shape[1] > k.shape[1]
    if q.dtype == torch.float32 and recurs and shares_keys and _convolutions_work():
        return _by_convolutions
    return _by_kernel


@cache
def _convolutions_work() -> bool:
    """The trial's sequences are too short to take that way, so it has a trial of its own."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 6, 8, generator=generator) for heads in (4, 2, 2))
    band = 3, 6, torch.full((3, 6), -torch.inf).triu_(4)
    try:
        found, expected = (way(q, k, v, 0.5)(*band) for way in (_by_convolutions, _by_kernel))
    except RuntimeError:  # This torch has no oneDNN.
        return False
    return torch.allclose(found, expected, atol=1e-5)


def _by_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attend:
    def attend(start: int, end: int, unseen: Tensor) -> Tensor:
        seen = q[:, :, start:end], k[:, :, :end], v[:, :, :end]
        mixed = functional.scaled_dot_product_attention(
            *seen, unseen, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
        return torch.unflatten(mixed.transpose(1, 2), 2, (k.shape[1], -1))

    return attend


def _by_products(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attend:
    """Twice as fast in bfloat16, where the fused kernel does not use the CPU's own instructions."""
    sequences, key_heads = k.shape[:2]
    queries = torch.mul(q, scale, out=q.new_empty(q.shape)).unflatten(1, (key_heads, -1)).flatten(end_dim=1)
    keys, values = k.flatten(end_dim=1).mT, v.flatten(end_dim=1)

    def attend(start: int, end: int, unseen: Tensor) -> Tensor:
        scores = torch.bmm(queries[:, :, start:end].flatten(1, 2), keys[:, :, :end])
        scores.view(-1, *unseen.shape)[:, :, start:] += unseen[:, start:]
        # The kernel keeps scores in float32. Large ones, as Pythia and Qwen have, need that.
        if scores[:, ::8].amax(-1).abs().max() > _LARGEST_SCORE:
            return _by_kernel(q, k, v, scale)(start, end, unseen)
        mixed = torch.bmm(torch.softmax(scores, -1, out=scores), values[:, :end])
        return mixed.view(sequences, key_heads, -1, end - start, v.shape[-1]).permute(0, 3, 1, 2, 4)

    return attend


def _by_convolutions(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attend:
    """For shared keys in float32. torch's own products go to MKL, at half oneDNN's speed on an AMD CPU."""
    sequences, key_heads = k.shape[:2]
    queries = q.unflatten(1, (key_heads, -1)).permute(3, 2, 0, 1, 4).contiguous().flatten(2, 3)
    keys, values = (k * scale).flatten(end_dim=1), v.flatten(end_dim=1).mT.contiguous()

    def attend(start: int, end: int, unseen: Tensor) -> Tensor:
        scores = _grouped_product(queries[start:end], keys[:, :end])
        scores[..., start:] += unseen[:, None, None, start:]
        mixed = _grouped_product(torch.softmax(scores, -1, out=scores), values[:, :, :end])
        return torch.unflatten(mixed, 2, (sequences, key_heads)).permute(2, 0, 3, 1, 4)

    return attend


def _grouped_product(x: Tensor, weights: Tensor) -> Tensor:
    """`[a, b, groups, inputs]` by `[groups, outputs, inputs]`, as a convolution: oneDNN's batched product."""
    groups, _, inputs = weights.shape
    image, filters = x.flatten(2)[None].permute(0, 3, 1, 2), weights.reshape(-1, inputs, 1, 1)
    product = torch.mkldnn_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), groups)
    return torch.unflatten(product[0].permute(1, 2, 0), 2, (groups, -1))


def use_causal_bands(subject: Subject, undo: ExitStack) -> bool:
    ours = {
        module
        for _, block in loaded_blocks(subject)
        for module in block.modules()
        if getattr(module, "is_causal", False)
        and getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
    }
    if subject.device.type != "cpu" or not ours:
        return False
    plain = ALL_ATTENTION_FUNCTIONS["sdpa"]
    undo.callback(ALL_ATTENTION_FUNCTIONS.__setitem__, "sdpa", plain)
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_banded, plain, ours)
    return True
