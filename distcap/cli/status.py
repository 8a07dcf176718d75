"""`distcap status`: where a job stands."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from distcap.cli.arguments import JsonOption, OutputOrJob, target_from
from distcap.cli.printing import say, say_json, say_table
from distcap.errors import FailureError
from distcap.job.quantities import counted, first_few, format_duration, format_size

if TYPE_CHECKING:
    from distcap.runtime.status import Status

_NAMED = 5


def status(arguments: OutputOrJob, as_json: JsonOption = False) -> None:
    """Show a job's progress, what is missing, and the command that finishes it."""
    from distcap.format.plan.job_plan import read_plan
    from distcap.runtime.plan.inputs import refuse_changed
    from distcap.runtime.status import job_status
    from distcap.storage.opening import open_folder

    output, options, job = target_from(arguments)
    folder = open_folder(output, options)
    found = job_status(folder, read_plan(folder), job)
    if as_json:
        say_json(asdict(found))
    elif found.complete:
        tokens = f"{counted(found.tokens, 'token')} in " if found.tokens else ""  # Only text has any.
        amount = tokens + counted(found.shards, "shard")
        say(f"{folder.name} is complete: {amount}, {format_size(found.bytes)}.")
    elif found.changed_inputs:
        say(f"{folder.name} is out of date. Its {counted(found.shards, 'shard')} can still be read.")
    else:
        say_unfinished(folder.name, found)
    refuse_changed(folder, found.changed_inputs)
    refuse_lost(folder.name, found)


def refuse_lost(output: str, found: "Status") -> None:
    if found.lost:
        problem = f"{output} has lost {counted(found.lost, 'finished shard')}"
        raise FailureError(problem, remedy="Put back what is missing, or run the job again to rewrite it.")


def say_unfinished(output: str, found: "Status") -> None:
    done = min(found.bytes / max(found.expected_bytes, 1), 0.99)
    say(f"{output} is not complete: about {done:.0%} is done.")
    lines = [
        ("shards", f"{found.shards:,} of about {found.expected_shards:,}"),
        ("tokens", f"about {found.tokens:,} of {found.expected_tokens:,}"),
        ("size", f"{format_size(found.bytes)} of about {format_size(found.expected_bytes)}"),
        ("running", f"{counted(found.running_ranks, 'rank')} reported in the last minutes"),
    ]
    if found.tokens_per_second and found.seconds_left is not None:
        pace = f"{found.tokens_per_second:,.0f} tokens a second, {format_duration(found.seconds_left)} left"
        lines.append(("rate" if found.running_ranks else "last rate", pace))
    lists = {
        "missing": found.missing,
        "lanes not at their end": found.unfinished_lanes,
        "without a receipt": found.damaged,
    }
    lines += [(label, first_few(names, _NAMED)) for label, names in lists.items() if names]
    if found.tasks > 1 and found.unfinished_tasks:
        lines.append(("unfinished tasks", f"{','.join(map(str, found.unfinished_tasks))} (of {found.tasks})"))
    say_table(lines)
    say(f"To finish it, under any launcher:\n    {found.command}")
