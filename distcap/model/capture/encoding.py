"""Encodes rows into a store's members, on the rows' own device. format/plan/hooks.py decodes them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distcap.format.plan.hooks import INT8_GROUP
from distcap.model.loading.meta_model import DTYPES


class Encoded(NamedTuple):
    members: list[Tensor]
    """Contiguous. A float store's is the given tensor itself, if that has the store's dtype."""
    stored: Tensor
    """`[rows, width]` as a reader will decode them."""
    extremes: Tensor | None = None
    """Float32 `[rows, 2]`, from a store that would hide a value that is not finite."""


def float_dtype(store: str) -> torch.dtype | None:
    """None for a compact store."""
    return next((dtype for name, dtype in DTYPES.items() if name == store), None)


def encode(rows: Tensor, store: str) -> Encoded:
    if store == "int8":
        return _int8(rows)
    if store == "sign":
        return _sign(rows)
    if store.startswith("topk"):
        return _topk(rows, int(store.removeprefix("topk:")))
    cast = rows.to(float_dtype(store)).contiguous()
    return Encoded([cast.view(torch.uint16) if store == "bfloat16" else cast], cast)


def _grouped(rows: Tensor, size: int) -> Tensor:
    """`[rows, groups, size]`, the last group filled up with zeros."""
    if missing := -rows.shape[1] % size:
        rows = functional.pad(rows, (0, missing))
    return rows.reshape(len(rows), -1, size)


def _int8(rows: Tensor) -> Encoded:
    width = rows.shape[1]
    groups = _grouped(rows.float(), INT8_GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    steps = (groups / scales.clamp_min(torch.finfo(torch.float32).tiny)).round_()
    codes = steps.flatten(1)[:, :width].to(torch.int8).contiguous()
    stored = steps.mul_(scales).flatten(1)[:, :width]
    scales = scales.squeeze(-1).contiguous()
    return Encoded([codes, scales], stored)


def _sign(rows: Tensor) -> Encoded:
    positive = (rows > 0).contiguous()
    # Eight flags are the bytes of one little-endian word. The product gathers them in its top byte, with the
    # first flag in the highest bit, as np.packbits has it.
    words = _grouped(positive.view(torch.uint8), 8).view(torch.int64).squeeze(-1)
    packed = ((words * (0x8040201008040201 - 2**64)) >> 56).to(torch.uint8)
    extremes = torch.stack([rows.amin(1), rows.amax(1)], dim=1).float()
    return Encoded([packed.contiguous()], positive, extremes)


def _topk(rows: Tensor, k: int) -> Encoded:
    rows = rows.float()
    # topk ranks NaN above every number, so a value that is not finite is always among those kept.
    indices = rows.abs().topk(k).indices.contiguous()
    values = rows.gather(1, indices).contiguous()
    return Encoded([values, indices.int()], torch.zeros_like(rows).scatter_(1, indices, values))
