"""What is known of a job's model before any weight is loaded: its modules, and where its sites are."""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from distcap.errors import DistcapError, reported_under
from distcap.format.plan.model_plan import ModelPlan
from distcap.job.keys.model import CaptureKeys, HookKeys, ModelKeys
from distcap.job.schema import Job, lent_to
from distcap.model.loading.loader import call_loader, weights_digest
from distcap.model.loading.meta_model import DTYPES, build_meta_model, quiet_transformers
from distcap.model.loading.pinning import refuse_changes
from distcap.model.sites.choosing import Hook, choose_hooks
from distcap.model.sites.modalities import Shape, traced_shape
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
    """None where the input is arrays."""

    @property
    def takes_media(self) -> bool:
        """The job gives it images or sound."""
        return self.structure is not None and self.plan.takes != "tokens"


def sites_named(key: str, spec: str, traced: TracedModel) -> dict[str, Hook]:
    """A site as `capture.hooks` would find it, with refusals that name `key`."""
    if traced.structure is None:
        raise DistcapError(f"{key}: sites need tokens, and data.kind is arrays. Remove it.")
    with reported_under(key):
        capture = CaptureKeys(hooks=[HookKeys(site=spec)])
        return choose_hooks(capture, traced.module, traced.structure, traced.name)


def loaders_module(job: Job) -> tuple[nn.Module, dict[str, str]]:
    """With the digest of its weights. That of a lent module is in the job, where one is needed at all."""
    if (module := lent_to(job).module) is not None:
        return module, {}
    keys = model_keys(job)
    module = call_loader("model.loader", keys.loader or "", keys.kwargs, job.seed)
    return module, weights_digest(module)


def trace_model(job: Job, plan: ModelPlan, given: Shape | None = None) -> TracedModel:
    """`given` is the shape that the processor gives an image or a clip."""
    keys = model_keys(job)
    name = keys.name or plan.name
    if keys.loader is None:
        refuse_changes("model.name", plan, keys.hub_options)
        module = build_meta_model(keys, plan)
    else:
        module, files = loaders_module(job)
        if files != plan.files:
            raise DistcapError(
                f"model.loader: {name} returned other weights than when the job was planned. "
                "Make it return the same ones each time, or choose a new output."
            )
        if keys.dtype != "auto":
            module.to(DTYPES[plan.dtype])
    if job.data.kind == "arrays":
        return TracedModel(plan, name, module, None)
    lent = lent_to(job)
    media = None if plan.takes == "tokens" else traced_shape(module, given)
    if lent.structure is None or media not in (None, lent.structure.trace.calls[0].inputs[0].shape[1:]):
        lent.structure = _plain_structure(module, name, media)
    return TracedModel(plan, name, module, lent.structure)


def _plain_structure(module: nn.Module, name: str, media: Shape | None) -> Structure:
    """A loaded model has fused attention and experts, which a trace cannot look into."""
    with quiet_transformers(), ExitStack() as undo:
        for settings in (vars(part.config) for part in module.modules() if isinstance(part, PreTrainedModel)):
            for key in settings.keys() & {
                "_attn_implementation_internal",
                "_experts_implementation_internal",
            }:
                undo.callback(settings.update, {key: settings[key]})
                settings[key] = "eager"
        return find_structure(module, name, media)
