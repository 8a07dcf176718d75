"""Activations and norms that models spell out step by step, in fewer passes over memory.

What a module computes is found by trying it, never from its name.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.kernels.patching import forward_of, has_own_forward, loaded_blocks, patch_forward
from distcap.model.sites.finders.block_flow import is_norm
from distcap.model.sites.points import Point

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "relu": functional.relu,
}


def activation_kind(module: nn.Module) -> str | None:
    if any(True for _ in module.parameters()):
        return None
    probe = torch.linspace(-30, 30, 601)
    found = forward_of(module)(probe.clone())
    return next(
        (kind for kind, f in _ACTIVATIONS.items() if torch.allclose(found, f(probe), atol=2e-6)), None
    )


def _gelu_tanh(x: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return functional.gelu(x, approximate="tanh")
    # The same function through a sigmoid, which a CPU computes several times faster than tanh.
    gate = torch.addcmul(x.new_tensor(1.5957691216057308), x, x, value=0.07135481627260025)
    return gate.mul_(x).sigmoid_().mul_(x)


def fuse_activations(hooked: HookedModel, undo: ExitStack) -> bool:
    points = [block.sites["mlp_act"] for block, _ in loaded_blocks(hooked)]
    modules = [hooked.model.get_submodule(point.module) for point in points if isinstance(point, Point)]
    slow = [module for module in modules if activation_kind(module) == "gelu_tanh"]
    for module in slow:
        patch_forward(undo, module, _gelu_tanh)
    return bool(slow)


def _rms_norm(plain: Callable[..., Tensor], norm: Any, epsilon: float, adds_one: bool, x: Tensor) -> Tensor:
    """With `adds_one` the gain is 1 + weight, as in Gemma. That sum is never rounded to 16 bits."""
    weight = norm.weight  # An offloaded one is there only during the call.
    if x.dtype != weight.dtype or torch.compiler.is_compiling():
        return plain(norm, x)
    return (_cpu_rms_norm if x.is_cpu else _kernel_rms_norm)(x, weight, epsilon, adds_one)


def _kernel_rms_norm(x: Tensor, weight: Tensor, epsilon: float, adds_one: bool) -> Tensor:
    normed = functional.rms_norm(x, weight.shape, None if adds_one else weight, epsilon)
    return normed.addcmul_(normed, weight) if adds_one else normed


def _cpu_rms_norm(x: Tensor, weight: Tensor, epsilon: float, adds_one: bool) -> Tensor:
    """torch has no fused kernel for a CPU."""
    wide = x.float()
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    scales = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    normed = x * scales if wide is x else wide.mul_(scales)
    return normed.mul_(weight.float() + 1).to(x.dtype) if adds_one else normed.to(x.dtype).mul_(weight)


def _rms_form(norm: Any) -> tuple[float, bool] | None:
    """Its epsilon and whether it adds one, if it is an RMS norm over the last axis and nothing more."""
    epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not (isinstance(epsilon, float) and has_own_forward(norm)):
        return None
    # A gated norm has a second argument, which may be optional.
    if len(inspect.signature(forward_of(norm)).parameters) != 1:
        return None
    if list(norm.state_dict()) != ["weight"] or norm.weight.ndim != 1:
        return None
    # A twin with known weights, since the real ones may be offloaded, or too near 0 or 1 to tell by.
    twin, ramp = copy.copy(norm), torch.linspace(-1, 3, len(norm.weight))
    twin._parameters = {"weight": ramp.flip(0)}
    probe = torch.stack([ramp, ramp * epsilon**0.5])[None]
    try:
        found = type(norm).forward(twin, probe.clone())
    except Exception:  # It wants another shape or device.
        return None
    for adds_one in (False, True):
        expected = _cpu_rms_norm(probe, twin.weight, epsilon, adds_one)
        if isinstance(found, Tensor) and found.shape == probe.shape and found.allclose(expected, atol=1e-5):
            return epsilon, adds_one
    return None


@torch.no_grad()
def fuse_norms(hooked: HookedModel, undo: ExitStack) -> bool:
    norms = [module for _, block in loaded_blocks(hooked) for module in block.modules() if is_norm(module)]
    forms = {norm: form for norm in norms if (form := _rms_form(norm))}
    for norm, form in forms.items():
        patch_forward(undo, norm, partial(_rms_norm, type(norm).forward, norm, *form))
    return bool(forms)
