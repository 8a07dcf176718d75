"""`distcap generate`: runs one rank."""

import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from distcap.cli.arguments import JobArguments, split_job_arguments
from distcap.cli.printing import set_rank_prefix, warn
from distcap.cli.stats import say_stats
from distcap.errors import Stopped
from distcap.job.fingerprint import is_job_of
from distcap.job.overrides import may_hold_secrets, overridden, set_key
from distcap.job.schema import Job, parse_job
from distcap.runtime.identity import Identity, identify
from distcap.runtime.signals import StopSignal, stop_on_signals

# The flags of existing capture scripts, and the job keys that they set.
_FLAG_KEYS = {
    "model_name": "model.name",
    "dataset": "data.source",
    "dataset_config": "data.config",
    "output_dir": "output",
    "max_samples": "data.max_docs",
    "seed": "seed",
    "device": "run.device",
}


def _flag(name: str) -> Any:
    return typer.Option(f"--{name}", metavar="VALUE", help=f"Sets {_FLAG_KEYS[name]}.")


def generate(
    arguments: JobArguments = None,
    task: Annotated[
        str | None, typer.Option(metavar="I/N", help="This launch is task I of N, from 0.")
    ] = None,
    model_name: Annotated[str | None, _flag("model_name")] = None,
    dataset: Annotated[str | None, _flag("dataset")] = None,
    dataset_config: Annotated[str | None, _flag("dataset_config")] = None,
    output_dir: Annotated[str | None, _flag("output_dir")] = None,
    max_samples: Annotated[str | None, _flag("max_samples")] = None,
    seed: Annotated[str | None, _flag("seed")] = None,
    device: Annotated[str | None, _flag("device")] = None,
    show_stats: Annotated[
        bool,
        typer.Option("--show_stats", help="Print the output's statistics, running the job first if need be."),
    ] = False,
) -> None:
    """Run this rank's share of a job. Run it again to finish what is missing."""
    values = (model_name, dataset, dataset_config, output_dir, max_samples, seed, device)
    flags = {flag: value for flag, value in zip(_FLAG_KEYS, values, strict=True) if value is not None}
    try:
        with stop_on_signals(exiting=True) as stop:
            identity = identify(os.environ, task)
            set_rank_prefix(identity.prefix)
            from_file, overrides = split_job_arguments(arguments)
            settings = with_flags(from_file, flags, overrides)
            if show_stats and _only_show_stats(settings):
                return
            private = set(filter(may_hold_secrets, overrides))
            repeatable = [argument for argument in arguments or [] if argument not in private]
            repeatable += [word for flag, value in flags.items() for word in (f"--{flag}", value)]
            _run_rank(parse_job(settings), identity, stop, repeatable, show_stats)
    except Stopped as stopped:
        warn(f"{stopped}. Finished shards are kept; run the same command again to go on.")
        sys.exit(stopped.exit_code)


def with_flags(settings: dict[str, Any], flags: Mapping[str, str], overrides: list[str]) -> dict[str, Any]:
    """Flags beat the job file, overrides beat both, and the scripts' defaults fill what is left."""
    for flag, value in flags.items():
        set_key(settings, _FLAG_KEYS[flag], value)
    settings = overridden(settings, overrides)
    if "model_name" not in flags:
        return settings
    if not isinstance(settings.get("data"), dict) or not settings["data"].get("mix"):
        _default(settings, "data.source", "allenai/c4")
    if settings["data"].get("source") == "allenai/c4" and not settings["data"].get("files"):
        _default(settings, "data.config", "en")
    if not settings["data"].get("max_tokens"):
        _default(settings, "data.max_docs", 100_000)
    _default(settings, "tokens.mode", "truncate")
    _default(settings, "capture.hooks", ["mlp_in.*", "mlp_gate.*"])
    return settings


def _default(settings: dict[str, Any], path: str, value: object) -> None:
    section, key = path.split(".")
    if not isinstance(settings.get(section), dict) or key not in settings[section]:
        set_key(settings, path, value)


def _only_show_stats(settings: dict[str, Any]) -> bool:
    """Scripts pass --show_stats with little else to look at an output that is there."""
    from distcap.format.names import MANIFEST_PATH
    from distcap.format.output.losses import lost_among
    from distcap.format.output.reader import Output
    from distcap.format.plan.job_plan import read_plan
    from distcap.runtime.plan.claim import raises_the_budget
    from distcap.runtime.plan.inputs import require_same_inputs
    from distcap.storage.opening import open_folder

    output = settings.get("output")
    if not isinstance(output, str):
        return False
    job = parse_job(settings) if "data" in settings else None
    options = job.run.output_options if job else {}
    if job and not open_folder(output, options).exists(MANIFEST_PATH):
        return False
    found = Output.open(output, options)
    if job and not is_job_of(found.manifest.fingerprint, job):
        if raises_the_budget(read_plan(found.folder), job):
            return False
        warn(f"{found.folder.name} holds another job, which these figures are of. Nothing ran.", "warning: ")
    elif job and lost_among(found.folder, found.manifest.shards):
        return False
    else:
        require_same_inputs(found.folder, read_plan(found.folder), job)
    say_stats(found.manifest)
    return True


def _run_rank(job: Job, identity: Identity, stop: StopSignal, arguments: list[str], show_stats: bool) -> None:
    from distcap.cli.outcome import say_estimate, say_outcome
    from distcap.cli.progress import showing
    from distcap.runtime.rank import Rank

    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would fill a cluster's logs.
    rank = Rank(job, identity, stop, arguments)
    with showing(rank.progress, live=identity.world_size == 1):
        manifest = rank.run(say_estimate if identity.rank == 0 else lambda plan: None)
    if manifest and show_stats:
        say_stats(manifest)
    say_outcome(rank.folder.name, manifest, identity, rank.progress)
