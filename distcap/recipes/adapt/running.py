"""One rank's run of an adapt job, from the job to its results."""

from collections.abc import Callable

from distcap.job.schema import Job
from distcap.recipes.adapt.output import AdaptOutput
from distcap.recipes.adapt.planning import checked_keys, identity_of, make_plan
from distcap.recipes.adapt.records import Evaluation, Result
from distcap.runtime.identity import Identity
from distcap.runtime.signals import StopSignal


def run_adapt(
    job: Job, identity: Identity, stop: StopSignal, announce: Callable[[int, Evaluation], None]
) -> dict[int, Result]:
    """The results of every finished adapter in the output, by LoRA rank."""
    keys, output = checked_keys(job), AdaptOutput(job)
    plan = output.find_plan()
    if plan is not None:
        output.require_job(plan, *identity_of(job))
    finished = output.results()
    if pending := [lora_rank for lora_rank in keys.lora_ranks if lora_rank not in finished]:
        from distcap.recipes.adapt.sweep import Sweep  # Imports torch, which a finished job can spare.

        output.folder.require_writable()
        proposed = plan or make_plan(job)
        sweep = Sweep(job, proposed, output, identity.seat)
        # Only now, so that a corrected job can run in the same folder.
        plan = plan or output.claim(proposed)
        if plan != proposed:
            del sweep
            sweep = Sweep(job, plan, output, identity.seat)
        sweep.train(pending, stop, announce)
    elif plan is not None and identity.rank == 0:
        output.save_results(plan)  # A kill may have come between an adapter's last file and this one.
    return output.results()
