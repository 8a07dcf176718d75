"""Spares a model's later calls the trace and the trial, which take far longer than a few sentences.

Both judge the model's code and settings, so they hold whatever becomes of the values of its weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedConfig

from distcap.job.schema import Job, Lent
from distcap.model.kernels.patching import has_own_forward
from distcap.model.sites.structure import Structure


@dataclass
class _Known:
    architecture: list[object]
    structure: Structure | None = None
    verdicts: dict[str, Any] = field(default_factory=dict)


_known: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()


@contextmanager
def remembering(job: Job, lent: Lent) -> Iterator[None]:
    model = lent.module
    if any(map(_runs_callers_code, model.modules())):
        yield  # What a hook does can change unseen from one call to the next.
        return
    architecture = [job.model and job.model.dtype, *_architecture(model)]
    known = _known.pop(model, None)
    if known is None or known.architecture != architecture:
        known = _Known(architecture)
    settings = job.model_dump_json(exclude={"output": True, "data": True, "model": {"kwargs"}})
    lent.structure, lent.verdict = known.structure, known.verdicts.get(settings)
    _bind(lent.structure, dict(model.named_modules()))
    try:
        yield
    finally:
        _bind(lent.structure, {})  # Or a model that the caller deletes would never be freed.
        known.structure, known.verdicts[settings] = lent.structure, lent.verdict
        _known[model] = known


def _bind(structure: Structure | None, modules: dict[str, Any]) -> None:
    for call in structure.trace.calls if structure else ():
        call.module = modules.get(call.path)  # type: ignore[assignment]


def _runs_callers_code(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # transformers leaves hooks of its own, once it has been asked for hidden states.
    foreign = (not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return any(foreign) or not has_own_forward(module)


def _architecture(model: nn.Module) -> Iterator[object]:
    configs = {}
    for path, module in model.named_modules():
        yield path, type(module), type(module).forward
        yield from ((w.shape, w.dtype, w.device) for w in module.parameters(recurse=False))
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
            elif isinstance(value, int | float | str) and name != "training" and not name.startswith("_"):
                yield name, value
    yield from (repr(vars(config)) for config in configs.values())
