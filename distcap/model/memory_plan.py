"""For `distcap plan`: which way a job would run on this machine, and the memory that it needs."""

from typing import Literal, NamedTuple

import torch

from distcap.format.plan.hooks import input_shape
from distcap.format.plan.job_plan import Plan
from distcap.job.schema import Job
from distcap.model.capture.hooked_model import unneeded_modules
from distcap.model.layerwise.rule import footprint_of, layerwise_budget, obstacle, resident_capacity
from distcap.model.loading.devices import Placement, place
from distcap.model.loading.placement import LocalRank
from distcap.model.loading.traced_model import trace_model
from distcap.model.sae.encoders import encoder_bytes, load_encoders
from distcap.model.sae.splice import Splice
from distcap.model.sites.choosing import choose_hooks


class MemoryPlan(NamedTuple):
    way: Literal["resident", "layerwise", "device_map"]
    device: str
    limit_bytes: int
    weight_bytes: int
    """On the device at once."""
    sweep_tokens: int = 0
    residual_bytes: int = 0
    row_bytes: int = 0
    """On the host: a sweep's, and those of the sweep before while they are written."""


def plan_memory(job: Job, plan: Plan, sweep_tokens: int) -> MemoryPlan:
    """For a rank that has the machine to itself, and would like sweeps of that many tokens."""
    assert plan.model is not None
    placement, estimate = place(job.run, LocalRank()), plan.estimate
    capacity = resident_capacity(job, placement)
    whole = MemoryPlan(_way(placement), str(placement.device), capacity, estimate.weight_bytes)
    if job.run.layerwise is not True and job.run.max_memory is None and estimate.weight_bytes <= capacity:
        return whole  # Spares tracing the model again.
    traced = trace_model(job, plan.model, input_shape(plan.hooks))
    hooks = choose_hooks(job.capture, traced.module, traced.structure, traced.name)
    saes = Splice(job, traced, torch.device("meta")).nbytes if plan.model.splice else 0
    saes += encoder_bytes(load_encoders(job, plan.model, torch.device("meta")))
    unneeded = unneeded_modules(job, traced, hooks)
    budget = layerwise_budget(job, traced, unneeded, placement, saes)
    if budget is None:
        if obstacle(job, traced, unneeded):
            return whole
        # Quantised weights may fit, where the estimate's do not.
        return whole._replace(weight_bytes=footprint_of(traced, unneeded, saes, placement.device).weights)
    held, captured = budget.footprint.token, estimate.bytes / max(estimate.tokens, 1)
    tokens = min(sweep_tokens, estimate.tokens, int(1 / budget.fraction(held, captured)))
    sweep = tokens, tokens * held, round(budget.row_bytes(tokens * captured))
    return MemoryPlan("layerwise", whole.device, budget.on_device, budget.footprint.weights_at_once, *sweep)


def _way(placement: Placement) -> Literal["resident", "device_map"]:
    return "resident" if placement.device_map is None else "device_map"
