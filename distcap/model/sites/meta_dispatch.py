"""Runs operations on weights that were never loaded.

Activations stay real, if small, so that code which branches on their values still runs. On the meta device
it would not: transformers inspects masks, and a mixture of experts asks which experts were chosen.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_LARGEST_ACTIVATION = 2**24
_MANY_POSITIONS = 128


def run_with_meta_weights(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """`op`'s result, or zeros of its shape where an absent weight meets an activation."""
    if not any(tensor.is_meta for tensor in tensors):
        return op(*args, **kwargs)
    if op is torch.ops.aten._local_scalar_dense.default:
        return torch.zeros((), dtype=tensors[0].dtype).item()
    if op._schema.is_mutable:
        return args[0]
    leaves_meta = kwargs.get("device") not in (None, torch.device("meta"))
    if all(tensor.is_meta for tensor in tensors) and not leaves_meta:
        return op(*args, **kwargs)
    if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        # By far the commonest case, and the meta kernels are written in Python.
        return torch.zeros(args[-2].shape[0], args[-1].shape[1], dtype=args[-2].dtype)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return tree_map_only(Tensor, _zeros, op(*args, **kwargs | ({"device": "meta"} if leaves_meta else {})))


def run_without_scores(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """Likewise, and attention's scores stay absent: over patches or frames they would take seconds."""
    if op is torch.ops.aten.bmm.default and args[0].is_cpu:
        (count, queries, _), keys = args[0].shape, args[1].shape[2]
        if queries == keys >= _MANY_POSITIONS:
            return args[0].new_empty(count, queries, keys, device="meta")
    return run_with_meta_weights(op, args, kwargs, tensors)


def _zeros(like: Tensor) -> Tensor:
    return like if like.numel() > _LARGEST_ACTIVATION else torch.zeros(like.shape, dtype=like.dtype)
