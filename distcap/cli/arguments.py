"""Arguments that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from distcap.errors import DistcapError
from distcap.job.overrides import is_override, overridden
from distcap.job.schema import Job, parse_job, read_settings

JobArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[JOB.yaml] [KEY.PATH=VALUE]...", help="A job file, then overrides."),
]
OutputArgument = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output: a folder or URL.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def split_job_arguments(arguments: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
    """The job file's settings, which are empty if there is no file, and the overrides."""
    if not arguments:
        return {}, []
    first, *rest = arguments
    if is_override(first) and not Path(first[:200]).is_file():
        return {}, [first, *rest]
    if Path(first).is_dir():
        raise DistcapError(f"{first} is a folder. Name a job file, or give every key as key.path=value.")
    return read_settings(Path(first)), rest


def job_from(arguments: Sequence[str] | None) -> Job:
    return parse_job(overridden(*split_job_arguments(arguments)))
