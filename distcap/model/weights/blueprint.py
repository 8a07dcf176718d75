"""What is known of a job's model before any weight is loaded: its modules, and where its sites are."""

from dataclasses import dataclass

from torch import nn

from distcap.errors import DistcapError
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.model_keys import ModelKeys
from distcap.job.schema import Job
from distcap.model.sites.structure import Structure, find_structure
from distcap.model.weights.loader import call_loader, weights_digest
from distcap.model.weights.pinning import hub_options, refuse_changes
from distcap.model.weights.skeleton import DTYPES, build_skeleton, quiet_transformers


def model_keys(job: Job) -> ModelKeys:
    assert job.model is not None, "a job that only tokenises has no model"
    return job.model


@dataclass(frozen=True)
class Blueprint:
    plan: ModelPlan
    name: str
    """For messages: as the job spells it."""
    module: nn.Module
    """A skeleton on the meta device, or what the loader returned."""
    structure: Structure | None
    """None where the input is not tokens."""


def draw_blueprint(job: Job, plan: ModelPlan) -> Blueprint:
    keys = model_keys(job)
    name = keys.name or plan.name
    if keys.loader is None:
        refuse_changes("model.name", plan, hub_options(keys.kwargs))
        module = build_skeleton(keys, plan)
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
        return Blueprint(plan, name, module, None)
    with quiet_transformers():
        return Blueprint(plan, name, module, find_structure(module, name))
