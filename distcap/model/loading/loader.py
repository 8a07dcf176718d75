"""Calls the `package.module:function` that a job names, for a module that transformers does not load."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import xxhash
from torch import nn

from distcap.errors import DistcapError, suggestion
from distcap.job.secrets import one_line

_restore: ContextVar[ExitStack | None] = ContextVar("restore", default=None)


def is_loader(spec: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", spec))


def call_loader(key: str, spec: str, kwargs: Mapping[str, Any], seed: int) -> nn.Module:
    """Seeded, so that weights which the loader draws at random are the same on every rank."""
    if not is_loader(spec):
        raise DistcapError(f"{key}: {spec!r} is not of the form package.module:function.")
    module_name, function_name = spec.split(":")
    # `python -m` searches the current folder, and an installed command does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise DistcapError(
            f"{key}: cannot import {module_name} ({one_line(error)}). "
            "It must be installed, on PYTHONPATH, or under the current folder."
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        nearest = suggestion(function_name, vars(module))
        raise DistcapError(f"{key}: {module_name} has no function {function_name!r}.{nearest}")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            loaded = function(**kwargs)
    except Exception as error:
        raise DistcapError(f"{key}: {spec} failed ({one_line(error)}).") from error
    if not isinstance(loaded, nn.Module):
        raise DistcapError(f"{key}: {spec} returned a {type(loaded).__name__}, not a torch.nn.Module.")
    if (restore := _restore.get()) is not None:
        restore.callback(snapshot(loaded))
    return loaded.eval()


@contextmanager
def restoring_modules() -> Iterator[ExitStack]:
    """What loaders return meanwhile is put back as it came when the stack closes: the caller may hold it."""
    with ExitStack() as stack:
        token = _restore.set(stack)
        try:
            yield stack
        finally:
            _restore.reset(token)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Returns what undoes `eval`, freezing, a cast, a move, an adapter and a device map. It copies no weight.

    A copy of the module would not do: closures among its attributes would go on using the original.
    """
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    tables = [
        (table, dict(table))
        for module in model.modules()
        for table in (module._parameters, module._buffers, module._modules)
        if isinstance(table, dict)  # Those of a scripted module are not.
    ]
    hooks = [
        (table, set(table))
        for module in model.modules()
        for table in (module._forward_hooks, module._forward_pre_hooks)
    ]
    weights = [
        (weight, weight.data, weight.requires_grad, weight.grad, getattr(weight.grad, "data", None))
        for weight in model.parameters()
        if not nn.parameter.is_lazy(weight)
    ]
    modes = [(module, module.training) for module in model.modules()]

    def restore() -> None:
        for now, before in attributes:
            # Other values stay: the model's own code may have changed them along with its weights.
            for name in now.keys() - before.keys():
                del now[name]
            now |= {name: before[name] for name in before.keys() & {"forward", "_old_forward", "_hf_hook"}}
        for table, entries in tables:
            table.clear()
            table.update(entries)  # type: ignore[arg-type]
        # transformers attaches some on a first pass, and Ctrl-C can come before one of ours is noted.
        for attached, known in hooks:
            for number in attached.keys() - known:
                del attached[number]
        for weight, data, requires_grad, grad, grad_data in weights:
            weight.data = data
            # One made in inference mode refuses even its own value.
            if weight.requires_grad != requires_grad:
                weight.requires_grad = requires_grad
            if grad is not None and grad_data is not None:
                grad.data = grad_data
        for module, training in modes:
            module.training = training

    return restore


def weights_digest(model: nn.Module) -> dict[str, str]:
    """Stands in for the digests of files, since nobody knows which files a loader reads."""
    digest = xxhash.xxh3_128()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or nn.parameter.is_lazy(tensor)):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return {"weights": digest.hexdigest()}
