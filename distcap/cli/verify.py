"""`distcap verify`: finds damage, and prepares its repair."""

import sys
from typing import Annotated

import typer

from distcap.cli.arguments import JsonOption, OutputOrJob, target_from
from distcap.cli.meter import meter
from distcap.cli.printing import say, say_json, warn
from distcap.errors import FailureError
from distcap.job.quantities import counted, format_size

_REPAIR_HELP = "Move bad shards aside and clear stale temporary files. Never use it while ranks are running."


def verify(
    arguments: OutputOrJob,
    recompute: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Also run N random samples through the plain model, and compare."
        ),
    ] = 0,
    repair: Annotated[bool, typer.Option("--repair", help=_REPAIR_HELP)] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the size, checksum and structure of every shard.

    Name the job, not its output, to recompute with its run section, or if it names code to load.
    """
    from distcap.format.output.verify import repair_output, verify_output
    from distcap.format.plan.job_plan import read_plan
    from distcap.runtime.versions import changed_versions
    from distcap.storage.local import LocalFolder
    from distcap.storage.opening import open_folder
    from distcap.storage.s3.folder import S3Folder

    output, options, job = target_from(arguments)
    folder = open_folder(output, options)
    plan = read_plan(folder)
    if repair:
        warn(
            "--repair must not run beside live ranks: it would discard the shards that they are writing.",
            "note: ",
        )
    if recompute:
        from distcap.runtime.recompute import job_to_recompute, recompute_samples

        job = job_to_recompute(folder, plan, job)  # Refused now, and not after hours of reading.
    with meter("verifying") as progress:
        verdict = verify_output(folder, plan, progress)
    recomputed = []
    if recompute and job:
        recomputed = list(recompute_samples(folder, plan, job, verdict.intact, recompute))
    is_media = plan.data is not None and plan.data.media is not None
    if any(recomputed) and (changed := changed_versions(folder, decoders=is_media)):
        warn(
            f"ranks wrote this output with {', '.join(changed)}. Another version can give other rows, so "
            "recompute with theirs before you take the difference for damage.",
            "note: ",
        )
    problems = verdict.problems + [problem for problem in recomputed if problem]
    cleared = repair_output(folder, plan, problems) if repair else 0
    if as_json:
        found = {"ok": not problems, "complete": verdict.complete, "sound_shards": len(verdict.intact)}
        say_json(
            found
            | {
                "recomputed": len(recomputed),
                "problems": [p._asdict() for p in problems],
                "repaired": repair and bool(problems),
                "cleared": cleared,
            }
        )
    else:
        for path, problem in problems:
            say(f"{path}: {problem}")
        size = format_size(sum(entry.bytes for entry in verdict.intact))
        say(
            f"Checked {counted(len(verdict.intact), 'intact shard')} ({size})"
            + (f", recomputed {counted(len(recomputed), 'sample')}" if recompute else "")
            + f", and found {counted(len(problems), 'problem')}."
        )
        if cleared:
            say(f"Cleared {counted(cleared, 'stale temporary file')}.")
        if problems and repair:
            say(f"What was bad is now in {folder.where('damaged')}. Run the job again to heal the output.")
            if not isinstance(folder, LocalFolder | S3Folder):  # On S3 a cache notices the new ETag.
                say("Delete any cache folder that it was loaded with, which may keep the damage.")
        elif problems:
            say("With no rank running, add --repair, and then run the job again.")
        elif not verdict.complete:
            say("The job is not complete; `distcap status` says what is missing.")
    if problems:
        sys.exit(FailureError.exit_code)
