"""Arguments that several commands take."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from distcap.errors import DistcapError
from distcap.job.overrides import is_override, overridden
from distcap.job.schema import Job, parse_job, read_settings

if TYPE_CHECKING:
    from distcap.read.split import StoredSplit

_log = logging.getLogger(__name__)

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
    settings = read_settings(Path(first))
    _warn_of_a_model_beside(Path(first), overridden(settings, rest))
    return settings, rest


def _warn_of_a_model_beside(job_file: Path, settings: dict[str, Any]) -> None:
    """Its name would be looked up on the Hub, which may have another model, or ask for a login."""
    name = model.get("name") if isinstance(model := settings.get("model"), dict) else None
    if isinstance(name, str) and not os.path.exists(name) and os.path.isdir(job_file.parent / name):
        _log.warning(
            "model.name: %s is a folder beside the job file, but paths are relative to the folder that you "
            "run in. To use it, run from %s.",
            *(name, job_file.parent),
        )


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


def local_path(to: str) -> Path:
    if "://" in to:
        raise DistcapError(
            f"--to {to}: this is written to a local disk. Give a path, and copy it from there."
        )
    if not to.strip():
        raise DistcapError("--to is empty. Give a path.")
    return Path(os.path.abspath(os.path.expanduser(to)))


def split_from(arguments: Sequence[str], name: str) -> "StoredSplit":
    return split_of(target_from(arguments), name)


def split_of(target: Target, name: str) -> "StoredSplit":
    from distcap.format.output.reader import Output
    from distcap.read.split import StoredSplit

    split = StoredSplit(Output.open(target.output, target.options), name)
    if not split.sequences:
        raise DistcapError(f"the {name} split of {split.name} has no sequence. Choose another --split.")
    return split
