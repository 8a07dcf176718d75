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
from distcap.model.tuning.patching import loaded_blocks

BAND = 128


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
    # Short sequences, such as the trial's, are cut in two as well: the trial must see what the job will run.
    band = BAND if length > BAND else length if length > BAND // 2 else -(-length // 2)
    future = torch.full((length, length), -torch.inf, dtype=q.dtype).triu_(1)
    mixed = []
    for start in range(0, length, band):
        end = start + band
        part = functional.scaled_dot_product_attention(
            *(q[:, :, start:end], k[:, :, :end], v[:, :, :end]),
            attn_mask=future[start:end, :end] if start else None,
            is_causal=start == 0,
            scale=kwargs.get("scaling"),
            enable_gqa=k.shape[1] != q.shape[1],
        )
        mixed.append(part.transpose(1, 2))
    return torch.cat(mixed, dim=1) if len(mixed) > 1 else mixed[0].contiguous(), None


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
