"""`distcap merge`: writes the manifest of a job whose shards are all there."""

from contextlib import suppress

from distcap.cli.arguments import OutputOrJob, target_from
from distcap.cli.status import refuse_lost, say_unfinished
from distcap.errors import DistcapError, FailureError


def merge(arguments: OutputOrJob) -> None:
    """Write the manifest, or say what is missing. Needs no model."""
    from distcap.cli.outcome import say_complete
    from distcap.format.names import DATASETS_PATH, MANIFEST_PATH
    from distcap.format.output import merge as merging
    from distcap.format.output.datasets_config import datasets_config
    from distcap.format.plan.job_plan import read_plan
    from distcap.runtime.plan.inputs import require_same_inputs
    from distcap.runtime.status import shard_status
    from distcap.storage.opening import open_folder

    output, options, job = target_from(arguments)
    folder = open_folder(output, options)
    plan = read_plan(folder)
    # Not thorough, since a merge is promised to need no model and no source.
    require_same_inputs(folder, plan, job, thorough=False)
    if not folder.exists(MANIFEST_PATH):
        folder.probe()
    manifest = merging.merge(folder, plan)
    if manifest is None:
        later = read_plan(folder)
        found = shard_status(folder, later)
        say_unfinished(folder.name, found)
        refuse_lost(folder.name, found)
        if len(later.rounds) > len(plan.rounds) and later.makes_up():
            # launch/merge.sbatch looks for "a further round", and submits a task for it.
            problem = f"every rank has ended, but {folder.name} needs a further round to make up its budget"
            raise FailureError(problem, remedy="Run the job again; one rank is usually enough.")
        raise FailureError(f"{folder.name} cannot be merged until its missing shards are written.")
    config = datasets_config(manifest)
    if folder.read_if_present(DATASETS_PATH) != config:  # The first release wrote none.
        with suppress(DistcapError):  # A finished output may be read-only.
            folder.probe()
            folder.replace(DATASETS_PATH, config)
    say_complete(folder.name, manifest)
