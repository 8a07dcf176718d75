"""One rank's run of an adapt job: checks it, plans it, and trains the adapters that are missing."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from distcap.data.plan.conflicts import refuse_given
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.keys.adapt import AdaptKeys
from distcap.job.schema import Job
from distcap.recipes.adapt.output import AdaptOutput
from distcap.recipes.adapt.records import AdapterResult, AdaptPlan, Evaluation
from distcap.runtime.identity import Identity
from distcap.runtime.plan.inputs import changes_since, refuse_changed, relocated, tokenizer_files
from distcap.runtime.signals import StopSignal

# These choose which adapters are trained and where metrics go, and change no adapter.
_MAY_CHANGE = ("lora_ranks", "trackers")


def run_adapt(
    job: Job, identity: Identity, stop: StopSignal, announce: Callable[[int, Evaluation], None]
) -> dict[int, AdapterResult]:
    """The results of every finished adapter in the output, by LoRA rank."""
    keys, output = _checked_keys(job), AdaptOutput(job)
    plan = output.find_plan()
    if plan is not None:
        output.require_job(plan, *_fingerprint_and_settings(job))
        refuse_changed(output.folder, changes_since(output.folder, plan, job, thorough=identity.rank == 0))
        plan = relocated(job, plan)
    finished = output.results()
    if pending := [lora_rank for lora_rank in keys.lora_ranks if lora_rank not in finished]:
        from distcap.recipes.adapt.sweep import Sweep  # Slow to import, and a finished job needs none.

        output.folder.probe()
        proposed = plan or _make_plan(job)
        sweep = Sweep(job, proposed, output, identity.local)
        # Only now, so that a corrected job can run in the same folder.
        plan = plan or output.claim(proposed)
        if plan != proposed:
            del sweep
            sweep = Sweep(job, plan, output, identity.local)
        sweep.train(pending, stop, announce)
    elif plan is not None and identity.rank == 0:
        output.save_results(plan)  # A kill may have come between an adapter's last file and this one.
    return output.results()


def _checked_keys(job: Job) -> AdaptKeys:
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
    refuse_given(job.data, "data", ["mix"], "adapt would train on one part after another")
    refuse_given(job.tokens, "tokens", ["gzip_ratio"], "adapt stores no sequences")
    spreading = ["device_map", "layerwise", "max_memory", "offload_folder"]
    refuse_given(job.run, "run", spreading, "each rank trains a whole copy of the model")
    require_extra("peft", "distcap adapt")
    return job.adapt


def _fingerprint_and_settings(job: Job) -> tuple[str, dict[str, Any]]:
    """The fingerprint and the settings that all adapters of one output have in common."""
    assert job.adapt is not None
    common = job.model_copy(update={"adapt": AdaptKeys(**job.adapt.model_dump(exclude={*_MAY_CHANGE}))})
    settings = stored_settings(common)
    for key in _MAY_CHANGE:
        del settings["adapt"][key]
    return fingerprint(common), {key: settings[key] for key in ("seed", "model", "data", "tokens", "adapt")}


def _make_plan(job: Job) -> AdaptPlan:
    """Pins the model, the SAE and the data, without loading weights."""
    from distcap.data.plan.planner import plan_data  # Slow to import, and a rerun has its plan.
    from distcap.model.planning import pin_model

    model = pin_model(job)
    digest, settings = _fingerprint_and_settings(job)
    data = plan_data(job, model)
    return AdaptPlan(
        distcap=version("distcap"),
        fingerprint=digest,
        job=settings,
        model=model,
        data=data,
        tokenizer_files=tokenizer_files(data),
        algorithm=2,
    )
