"""What is known of a job's model before any weight is loaded: its modules, and where its sites are."""

from dataclasses import dataclass

from torch import nn

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.model_keys import ModelKeys
from distcap.job.schema import Job
from distcap.model.loading.loader import call_loader, weights_digest
from distcap.model.loading.meta_model import DTYPES, build_meta_model, quiet_transformers
from distcap.model.loading.pinning import hub_options, refuse_changes
from distcap.model.sites.structure import Structure, find_structure


def model_keys(job: Job) -> ModelKeys:
    assert job.model is not None, "a job that only tokenises has no model"
    return job.model


@dataclass(frozen=True)
class TracedModel:
    plan: ModelPlan
    name: str
    """For messages: as the job spells it."""
    module: nn.Module
    """On the meta device, or what the loader returned."""
    structure: Structure | None
    """None where the input is not tokens."""


def trace_model(job: Job, plan: ModelPlan) -> TracedModel:
    keys = model_keys(job)
    name = keys.name or plan.name
    if keys.loader is None:
        refuse_changes("model.name", plan, hub_options(keys.kwargs))
        module = build_meta_model(keys, plan)
    else:
        module = call_loader("model.loader", keys.loader, keys.kwargs, job.seed)
        if weights_digest(module) != plan.files:
            raise DistcapError(
                f"model.loader: {name} returned other weights than when the job was planned. "
                "Make it return the same ones each time, or choose a new output."
            )
        if keys.dtype != "auto":
            module.to(DTYPES[plan.dtype])
    if job.data.kind == "arrays":
        return TracedModel(plan, name, module, None)
    with quiet_transformers():
        return TracedModel(plan, name, module, find_structure(module, name))
