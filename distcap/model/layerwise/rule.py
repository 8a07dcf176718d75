"""Whether a job runs a layer at a time, and in how much memory. By total memory, not by what is free."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from distcap.errors import DistcapError
from distcap.job.quantities import format_size
from distcap.job.schema import Job
from distcap.model.layerwise.adapting import adapter_obstacle
from distcap.model.layerwise.checkpoint import is_streamed
from distcap.model.layerwise.quantised import bytes_an_element, method_of, quantiser_obstacle
from distcap.model.loading.adapters import adapter_config, adapter_options
from distcap.model.loading.devices import Placement, total_host_memory
from distcap.model.loading.meta_model import DTYPES
from distcap.model.loading.placement import LEAST_BATCH_ROOM, batch_room, gpus_of, memory_budgets
from distcap.model.loading.traced_model import TracedModel, model_keys
from distcap.model.sites.points import is_within_any

_log = logging.getLogger(__name__)

_BLOCKS_AT_ONCE = 3
"""The one that runs, the next, and room to cast, merge or pack that."""
_RESIDUALS_HELD = 3
"""A model's code keeps the embeddings, and often the positions' too, beside the residual."""


class Footprint(NamedTuple):
    """In bytes."""

    blocks: list[str]
    weights: int
    weights_at_once: int
    token: int
    """What a pass holds for each of its tokens while it waits for a block."""
    pair: int
    """And for each pair of a sequence's tokens, where the model builds its own masks."""


class MemoryBudget(NamedTuple):
    footprint: Footprint
    device: torch.device
    on_device: int
    """For weights and residuals."""
    on_host: int | None
    """For captured rows. None where the device has no memory of its own."""
    batch_room: int
    """What a GPU keeps for the batch under way."""

    def row_bytes(self, captured: float) -> float:
        """The most that sweeps which capture so many bytes take of the host."""
        rows = 2 * captured  # One sweep's rows are written while the next one's come in.
        return rows if self.on_host is None else 2 * rows  # Pinned blocks come in powers of two.

    def fraction(self, held: float, captured: float) -> float:
        """Of a sweep's memory, for passes that hold so many bytes on the device, and capture so many."""
        spare = max(self.on_device - self.footprint.weights_at_once, 1)
        rows = self.row_bytes(captured)
        return (held + rows) / spare if self.on_host is None else max(held / spare, rows / self.on_host)


def footprint_of(
    traced: TracedModel, unneeded: Sequence[str], other_weights: int, device: torch.device
) -> Footprint:
    assert traced.structure is not None
    itemsize, (sequences, length) = DTYPES[traced.plan.dtype].itemsize, traced.structure.trace.rows
    blocks = _blocks(traced, unneeded)
    kept = (weight for key, weight in traced.module.named_parameters() if not is_within_any(key, unneeded))
    modules = [traced.module.get_submodule(path) for path in blocks]
    sizes = sorted(_matrix_bytes(traced, module, device) for module in modules)
    matrices = sum(
        weight.numel() for block in modules for weight in block.parameters() if is_streamed(weight)
    )
    weights = other_weights + itemsize * (sum(weight.numel() for weight in kept) - matrices) + sum(sizes)
    calls = [call for path in blocks for call in traced.structure.trace.calls_of[path]]
    shapes = [value.shape for value in {view.value for call in calls for view in call.inputs[1:]}]
    linear, square = (sum(math.prod(s) for s in shapes if s.count(length) == axes) for axes in (1, 2))
    token = (_RESIDUALS_HELD * math.prod(calls[0].inputs[0].shape) + linear) // (sequences * length)
    pair = math.ceil(square / (sequences * length**2))
    at_once = weights - sum(sizes[:-_BLOCKS_AT_ONCE])
    return Footprint(blocks, weights, at_once, token * itemsize, pair * itemsize)


def _matrix_bytes(traced: TracedModel, block: nn.Module, device: torch.device) -> int:
    itemsize = DTYPES[traced.plan.dtype].itemsize
    sizes = {
        weight: weight.numel() * (bytes_an_element(traced.module, holder, device) or itemsize)
        for holder in block.modules()
        for weight in holder.parameters(recurse=False)
        if is_streamed(weight)
    }
    return math.ceil(sum(sizes.values()))


def _blocks(traced: TracedModel, unneeded: Sequence[str]) -> list[str]:
    paths = dict.fromkeys(block.path for block in traced.structure.blocks) if traced.structure else {}
    return [path for path in paths if not is_within_any(path, unneeded)]


def _used_outside_its_block(traced: TracedModel, blocks: Sequence[str]) -> str | None:
    """RWKV, for one, rescales its blocks' matrices as its first pass begins."""
    assert traced.structure is not None
    trace = traced.structure.trace
    calls = [call for block in traced.structure.blocks for call in trace.calls_of[block.path]]
    inside = {step for call in calls for step in range(call.start, call.end + 1)}
    made = [value for value in trace.values if value.step not in inside]
    touched = {*made, *(view.value for value in made for view in value.inputs)}
    weights = (named for path in blocks for named in trace.calls_of[path][0].module.named_parameters(path))
    return next((key for key, w in weights if is_streamed(w) and trace.value_of(w) in touched), None)


def obstacle(job: Job, traced: TracedModel, unneeded: Sequence[str]) -> str | None:
    """Why the job cannot run a layer at a time on any machine."""
    keys = model_keys(job)
    if isinstance(job.run.device_map, dict):
        return "run.device_map gives each block a place of its own"
    if job.generation is not None:
        return "generation would read every block's weights again for each new token"
    if keys.loader is not None:
        return "the module comes whole from a loader, and has no checkpoint to read blocks from"
    if not _blocks(traced, unneeded):
        return f"the job runs no transformer block of {traced.name}"
    if key := _used_outside_its_block(traced, _blocks(traced, unneeded)):
        return f"{traced.name} reads or changes {key} outside that block, where it would not be loaded"
    if why := quantiser_obstacle(traced.module, traced.name, keys.kwargs):
        return why
    if traced.plan.adapter is None:
        return None
    config = adapter_config(traced.plan.adapter, adapter_options(keys))
    return adapter_obstacle(config, method_of(traced.module))


def refuse_obstacle(job: Job, traced: TracedModel, unneeded: Sequence[str]) -> None:
    if job.run.layerwise is True and (why := obstacle(job, traced, unneeded)):
        raise DistcapError(why, key="run.layerwise", remedy="Leave it out.")


def resident_capacity(job: Job, placement: Placement) -> int:
    """The bytes of weights that a rank holds where it computes."""
    limits, gpus = _limits(job, placement)
    if gpus and job.run.device_map is None and job.run.max_memory is None:
        return _total(gpus[0]) - LEAST_BATCH_ROOM
    return sum(limits[gpu] for gpu in gpus) if gpus else limits["cpu"]


def _total(gpu: int) -> int:
    total: int = torch.cuda.get_device_properties(gpu).total_memory
    return total


def _limits(job: Job, placement: Placement) -> tuple[dict[int | str, int], range]:
    gpus = range(0)
    if placement.device.type == "cuda":
        one = range(placement.device.index, placement.device.index + 1)
        gpus = gpus_of(placement.local, torch.cuda.device_count()) if placement.device_map else one
    totals, asked = {gpu: _total(gpu) for gpu in gpus}, job.run.max_memory or {}
    return memory_budgets(placement.local, gpus, totals, total_host_memory(), asked), gpus


def layerwise_budget(
    job: Job, traced: TracedModel, unneeded: Sequence[str], placement: Placement, other_weights: int
) -> MemoryBudget | None:
    """None where the model is loaded whole, or offloaded by a device map."""
    run = job.run
    refuse_obstacle(job, traced, unneeded)
    if run.layerwise is False:
        return None
    # With a device map, or with no limit, a job has another way to run.
    is_only_way = run.layerwise is True or (run.max_memory is not None and run.device_map is None)
    if why := obstacle(job, traced, unneeded):
        if is_only_way:
            remedy = "Set run.device_map=auto, or leave it out."
            raise DistcapError(f"nothing can obey it, since {why}", key="run.max_memory", remedy=remedy)
        return None
    footprint = footprint_of(traced, unneeded, other_weights, placement.device)
    if run.layerwise == "auto" and footprint.weights <= resident_capacity(job, placement):
        return None
    limits, gpus = _limits(job, placement)
    limit = limits[gpus[0] if gpus else "cpu"]
    if footprint.weights_at_once > limit:
        if not is_only_way:
            return None
        raise DistcapError(
            f"a layer at a time, {traced.name} needs {format_size(footprint.weights_at_once)} for its "
            f"weights on {placement.device}, and has {format_size(limit)}",
            key="run.max_memory",
            remedy="Raise it, or set run.device_map=auto and leave run.layerwise out.",
        )
    if not gpus:
        return MemoryBudget(footprint, placement.device, limit, None, 0)
    if len(gpus) > 1:
        _log.warning("A layer at a time, a rank uses one of its %d GPUs. Start a rank for each.", len(gpus))
    return MemoryBudget(
        footprint, placement.device, limit, max(limits["cpu"], 1), batch_room(_total(gpus[0]))
    )
