"""On a CPU: causal attention in bands of queries, each of which meets only the keys up to its own end.

torch's CPU kernel takes keys 512 at a time, so at the usual lengths it computes the masked half as well.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from distcap.model.subject import Subject
from distcap.model.tuning.linear import has_kernels
from distcap.model.tuning.patching import loaded_blocks

BAND = 64
_LARGEST_SCORE = 32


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
    attend = _by_products if q.dtype == torch.bfloat16 and has_kernels(q.dtype) else _by_kernel
    future = torch.full((band, length + band), -torch.inf, dtype=q.dtype).triu_(length + 1)
    mixed = q.new_empty(len(q), length, q.shape[1], v.shape[-1])
    for start in range(0, length, band):
        end = min(start + band, length)
        unseen = future[: end - start, length - start : length - start + end]
        part = attend(q[:, :, start:end], k[:, :, :end], v[:, :, :end], unseen, scale)
        mixed[:, start:end] = part.transpose(1, 2)
    return mixed, None


def _by_kernel(q: Tensor, k: Tensor, v: Tensor, unseen: Tensor, scale: float) -> Tensor:
    grouped = k.shape[1] != q.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, unseen, scale=scale, enable_gqa=grouped)


def _by_products(q: Tensor, k: Tensor, v: Tensor, unseen: Tensor, scale: float) -> Tensor:
    """Twice as fast in bfloat16, where the fused kernel does not use the CPU's own instructions."""
    sequences, heads, band, width = q.shape
    scores = (q * scale).reshape(sequences, k.shape[1], -1, width) @ k.transpose(2, 3)
    scores.view(-1, *unseen.shape)[:, :, -band:] += unseen[:, -band:]
    # The kernel keeps scores in float32. Large ones, as Pythia and Qwen have, need that.
    if scores[:, :, ::8].amax(-1).abs().max() > _LARGEST_SCORE:
        return _by_kernel(q, k, v, unseen, scale)
    return (scores.softmax(-1) @ v).view(sequences, heads, band, -1)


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
