"""`distcap merge`: writes the manifest of a job whose shards are all there."""

from distcap.cli.arguments import OutputOrJob, target_from
from distcap.cli.status import say_unfinished
from distcap.errors import FailureError


def merge(arguments: OutputOrJob) -> None:
    """Write the manifest, or say what is missing. Needs no model."""
    from distcap.cli.outcome import say_complete
    from distcap.format.output import merge as merging
    from distcap.format.plan.job_plan import read_plan
    from distcap.runtime.status import job_status
    from distcap.storage.opening import open_folder

    output, options, _ = target_from(arguments)
    folder = open_folder(output, options)
    plan = read_plan(folder)
    manifest = merging.merge(folder, plan)
    if manifest is None:
        say_unfinished(folder.name, job_status(folder, plan))
        raise FailureError(f"{folder.name} cannot be merged until its missing shards are written.")
    say_complete(folder.name, manifest)
