"""Checks an adapt job, and pins its model, SAE and data, without loading weights."""

from importlib.metadata import version
from typing import Any

from distcap.data.plan.conflicts import refuse_given
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.job.adapt_keys import AdaptKeys
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.schema import Job
from distcap.recipes.adapt.records import AdaptPlan

# These say which adapters are trained and who watches, and change nothing about any one adapter.
_MAY_CHANGE = ("lora_ranks", "trackers")


def checked_keys(job: Job) -> AdaptKeys:
    if job.adapt is None:
        raise DistcapError("the job has no adapt section. Add one, as in adapt.lora_ranks=16.")
    if job.model is None or job.model.splice is None:
        raise DistcapError("model.splice is missing: there is no SAE to adapt to. Set its site and sae.")
    if not job.data.validation_tokens:
        raise DistcapError("data.validation_tokens is missing, and adapt measures on that split. Set it.")
    for name, section in (("capture", job.capture), ("shards", job.shards)):
        refuse_given(section, name, type(section).model_fields, "adapt stores no activations")
    refuse_given(job.model, "model", ["loader"], "peft needs a transformers model, from model.name")
    refuse_given(job.model, "model", ["adapter"], "the new adapter could not be loaded together with it")
    refuse_given(job.tokens, "tokens", ["gzip_ratio"], "adapt stores no sequences")
    spreading = ["device_map", "max_memory", "offload_folder"]
    refuse_given(job.run, "run", spreading, "each rank trains a whole copy of the model")
    require_extra("peft", "distcap adapt")
    return job.adapt


def identity_of(job: Job) -> tuple[str, dict[str, Any]]:
    """The fingerprint and the settings that all adapters of one output share."""
    assert job.adapt is not None
    shared = job.model_copy(update={"adapt": AdaptKeys(**job.adapt.model_dump(exclude={*_MAY_CHANGE}))})
    settings = stored_settings(shared)
    for key in _MAY_CHANGE:
        del settings["adapt"][key]
    return fingerprint(shared), {key: settings[key] for key in ("seed", "model", "data", "tokens", "adapt")}


def make_plan(job: Job) -> AdaptPlan:
    from distcap.data.plan.planner import plan_data  # Slow to import, and a rerun has its plan.
    from distcap.model.planning import pin_model

    model = pin_model(job)
    digest, settings = identity_of(job)
    return AdaptPlan(
        distcap=version("distcap"), fingerprint=digest, job=settings, model=model, data=plan_data(job, model)
    )
