"""Arguments that several commands share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from distcap.errors import DistcapError
from distcap.job.overrides import is_override, overridden
from distcap.job.schema import Job, parse_job, read_settings

JobArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[JOB.yaml] [KEY.PATH=VALUE]...", help="A job file, then overrides."),
]
OutputOrJob = Annotated[
    list[str],
    typer.Argument(
        metavar="OUTPUT | JOB.yaml [KEY.PATH=VALUE]...",
        help="A job's output, or the job itself, whose run.output_options then apply.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def split_job_arguments(arguments: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
    """The job file's settings, which are empty if there is no file, and the overrides."""
    if not arguments:
        return {}, []
    first, *rest = arguments
    if is_override(first) and not os.path.isfile(first):
        return {}, [first, *rest]
    if os.path.isdir(first):
        raise DistcapError(f"{first} is a folder. Name a job file, or give every key as key.path=value.")
    return read_settings(Path(first)), rest


class Target(NamedTuple):
    output: str
    options: dict[str, Any]
    job: Job | None


def target_from(arguments: Sequence[str]) -> Target:
    """An output is never a file, so the two forms cannot be confused."""
    if len(arguments) == 1 and not os.path.isfile(arguments[0]):
        return Target(arguments[0], {}, None)
    job = job_from(arguments)
    return Target(job.output, job.run.output_options, job)


def job_from(arguments: Sequence[str] | None) -> Job:
    return parse_job(overridden(*split_job_arguments(arguments)))
