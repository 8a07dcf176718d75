"""Rotary position embeddings in two passes over the queries and keys, where transformers takes five."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.kernels.patching import loaded_blocks, patch_library

_FUNCTION = "apply_rotary_pos_emb"


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, cos, sin = x.shape[-1] // 2, cos.unsqueeze(1), sin.unsqueeze(1)
    turned = x * cos
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    turned[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return turned


def _rotate(plain: Callable[..., Any], hooked: HookedModel, *args: Tensor, **kwargs: Any) -> Any:
    """Any call but the usual one, such as for a part of each head, stays with the model's own code."""
    if torch.compiler.is_compiling() or hooked.batch is None or kwargs or len(args) != 4:
        return plain(*args, **kwargs)
    q, k, cos, sin = args
    if cos.ndim != 3 or len({(x.shape[-1], x.dtype) for x in args}) > 1:
        return plain(*args)
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _rotates_halves(function: Callable[..., Any]) -> bool:
    """Some families pair neighbouring channels instead, under the same name."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    q, k, cos, sin = random(2, 4, 3, 8), random(2, 2, 3, 8), random(2, 3, 8), random(2, 3, 8)
    try:
        pairs = zip(function(q, k, cos, sin), (q, k), strict=True)
        return all(torch.allclose(found, _rotated(x, cos, sin), atol=1e-5) for found, x in pairs)
    except Exception:  # It takes other arguments.
        return False


def fuse_rotations(hooked: HookedModel, undo: ExitStack) -> bool:
    kinds = {type(module) for _, block in loaded_blocks(hooked) for module in block.modules()}
    sources = {inspect.getmodule(kind) for kind in kinds}
    fused = False
    for source in sources:
        if source and (plain := getattr(source, _FUNCTION, None)) and _rotates_halves(plain):
            patch_library(undo, source, _FUNCTION, partial(_rotate, plain, hooked))
            fused = True
    return fused
