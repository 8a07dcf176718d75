"""On CUDA: a whole batch's causal attention in one call of a variable-length kernel."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from distcap.model.capture.inputs.layout import Layout, OnDevices
from distcap.model.kernels.tiled_attention import Scoring, TiledAttention

_CAUSAL_FROM_BOTTOM_RIGHT = 2


def has_varlen_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def has_flash_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def kernel_for(q: Tensor, v: Tensor, scoring: Scoring) -> Literal["flash", "efficient"] | None:
    width = q.shape[-1]
    if (
        not has_varlen_kernels(q.device)
        or scoring.softcap
        or width != v.shape[-1]
        or width % 8
        or width > 256
    ):
        return None
    if q.dtype != torch.float32 and has_flash_kernel(q.device):
        return "flash"
    return "efficient" if q.dtype != torch.bfloat16 and scoring.sinks is None else None


class VarlenAttention:
    """For one batch. A layer that no kernel suits goes to the tiles."""

    def __init__(self, layout: Layout) -> None:
        self._tiled = TiledAttention(layout)
        paths = layout.paths * len(layout.tokens)
        own, whole = [own for _, own in paths], [len(path) for path, _ in paths]
        self._starts = [OnDevices(np.cumsum([0, *lengths], dtype=np.int32)) for lengths in (own, whole)]
        self._longest = max(own), max(whole)
        # The kernels want each sequence's keys side by side, and take its queries for the last of them.
        self._keys = None if own == whole else OnDevices(np.concatenate([path for path, _ in paths]))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if (kernel := kernel_for(q, v, scoring)) is None:
            return self._tiled(q, k, v, scoring)
        mixed = (self._flash if kernel == "flash" else self._efficient)(*self._flat(q, k, v), scoring)
        return mixed.view(len(q), q.shape[2], -1, v.shape[-1])

    def _flat(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each `[tokens, heads, head width]`."""
        q, k, v = (x.transpose(1, 2).flatten(end_dim=1).contiguous() for x in (q, k, v))
        if self._keys is not None:
            k, v = (x.index_select(0, self._keys.on(x.device)) for x in (k, v))
        return q, k, v

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        # torch.nn.attention.varlen wraps this operation, with other arguments in each version.
        result: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *(q, k, v, *(starts.on(q.device) for starts in self._starts), *self._longest),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scoring.scale,
            window_size_left=scoring.window and scoring.window - 1,
            window_size_right=scoring.window and 0,
        )
        mixed, log_sums = result[:2]
        if scoring.sinks is None:
            return mixed
        # A sink only adds to the softmax's denominator, whose logarithm is `[heads, tokens]`.
        return (mixed * torch.sigmoid(log_sums.T - scoring.sinks)[..., None]).to(q.dtype)

    def _efficient(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """For float32 and older GPUs. It wants a key head for each head."""
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        mixed: Tensor = torch.ops.aten._efficient_attention_forward(
            *(q[None], k[None], v[None], None, *(starts.on(q.device) for starts in self._starts)),
            *self._longest,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT,
            scale=scoring.scale,
            window_size=scoring.window,
        )[0]
        return mixed
