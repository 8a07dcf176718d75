"""Activations and norms that models spell out step by step, in fewer passes over memory.

What a module computes is found by trying it, never from its name.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from distcap.model.sites.block_flow import is_norm
from distcap.model.sites.points import Point
from distcap.model.subject import Subject
from distcap.model.tuning.patching import is_free, loaded_blocks, patch

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "relu": functional.relu,
}


def activation_kind(module: nn.Module) -> str | None:
    if any(True for _ in module.parameters()) or not is_free(module):
        return None
    probe = torch.linspace(-30, 30, 601)
    found = module.forward(probe.clone())
    return next(
        (kind for kind, f in _ACTIVATIONS.items() if torch.allclose(found, f(probe), atol=2e-6)), None
    )


def _gelu_tanh(x: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # The same function through a sigmoid, which a CPU computes several times faster than tanh.
    gate = torch.addcmul(x.new_tensor(1.5957691216057308), x, x, value=0.07135481627260025)
    return gate.mul_(x).sigmoid_().mul_(x)


def fuse_activations(subject: Subject, undo: ExitStack) -> bool:
    points = [block.sites["mlp_act"] for block, _ in loaded_blocks(subject)]
    modules = [subject.model.get_submodule(point.module) for point in points if isinstance(point, Point)]
    slow = [module for module in modules if activation_kind(module) == "gelu_tanh"]
    for module in slow:
        patch(undo, module, "forward", _gelu_tanh)
    return bool(slow)


def _rms_norm(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    wide = x.float()
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    scales = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return (x * scales if wide is x else wide.mul_(scales).to(x.dtype)).mul_(weight)


@torch.no_grad()
def fuse_norms(subject: Subject, undo: ExitStack) -> bool:
    fused = False
    for module in (module for _, block in loaded_blocks(subject) for module in block.modules()):
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if not (is_norm(module) and is_free(module) and isinstance(weight, Tensor) and epsilon is not None):
            continue
        fast = partial(_rms_norm, weight, epsilon)
        probe = torch.linspace(-1, 3, weight.shape[-1]).to(weight)[None]
        if weight.ndim == 1 and torch.allclose(
            module(probe), fast(probe), rtol=4 * torch.finfo(weight.dtype).eps
        ):
            patch(undo, module, "forward", fast)
            fused = True
    return fused
