"""`distcap plan`: checks a job and estimates its size, without loading weights."""

from typing import TYPE_CHECKING, Annotated

import typer

from distcap.cli.arguments import JobArguments, JsonOption, job_from
from distcap.cli.printing import say, say_json, say_table
from distcap.errors import DistcapError
from distcap.job.quantities import counted, format_size
from distcap.job.schema import Job
from distcap.job.secrets import redacted

if TYPE_CHECKING:
    from distcap.format.plan.job_plan import Plan
    from distcap.model.memory_plan import MemoryPlan


def plan(
    arguments: JobArguments = None,
    write: Annotated[
        bool, typer.Option("--write", help="Create job.json, or replace one that has no shard.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a job and estimate its size, without loading weights."""
    from distcap.runtime.plan.claim import preview_plan

    job = job_from(arguments)
    planned = preview_plan(job, write=write)
    estimate, advice = planned.estimate, _advice(job, planned)
    memory = _memory(job, planned, advice)
    lanes = len({lane.number for lane in planned.lanes})
    if as_json:
        hooks = {name: hook.model_dump(mode="json") for name, hook in planned.hooks.items()}
        about = {"output": redacted(job.output), "fingerprint": planned.latest_fingerprint, "hooks": hooks}
        say_json(
            about
            | estimate.model_dump()
            | {"lanes": lanes, "busy_ranks": estimate.shards, "notes": advice}
            | {"memory": memory and memory._asdict()}
        )
        return
    if planned.hooks:
        say_table(
            [(name, h.width, h.store, f"{h.side} of {h.module}") for name, h in planned.hooks.items()],
            ("hook", "width", "store", "tensor"),
        )
        say()
    roughly = "" if estimate.exact else "about "
    lines = [
        ("tokens", f"{roughly}{estimate.tokens:,} in {counted(estimate.sequences, 'sequence')}"),
        ("shards", f"about {estimate.shards:,}, from {counted(lanes, 'lane')}"),
        ("size", f"about {format_size(estimate.bytes)}, and {format_size(estimate.record_bytes)} of records"),
        (
            "ranks",
            f"up to {estimate.shards:,} can be kept busy; beyond {lanes:,}, several read a lane",
        ),
    ]
    if planned.model:
        lines.append(
            (
                "weights",
                f"{format_size(estimate.weight_bytes)} to load on each rank, in {planned.model.dtype}",
            )
        )
    say_table(lines + (_memory_lines(memory) if memory else []))
    for note in advice:
        say(f"\nNote: {note}")
    if write:
        say(f"\nThe plan is in {redacted(job.output).rstrip('/')}/job.json.")


def _memory(job: Job, planned: "Plan", notes: list[str]) -> "MemoryPlan | None":
    if planned.model is None:
        return None
    from distcap.model.memory_plan import plan_memory
    from distcap.runtime.sweeps import SWEEP_TOKENS

    try:
        return plan_memory(job, planned, SWEEP_TOKENS)
    except DistcapError as error:  # A job is often planned on a machine without its GPUs.
        notes.append(f"the job would not run on this machine. {error}")
        return None


def _memory_lines(memory: "MemoryPlan") -> list[tuple[str, str]]:
    weights, limit = format_size(memory.weight_bytes), format_size(memory.limit_bytes)
    if memory.way != "layerwise":
        ways = {
            "resident": f"with the whole model on {memory.device}",
            "device_map": "mapped over the devices",
        }
        return [
            ("runs", f"{ways[memory.way]} of this machine"),
            ("memory", f"{weights} of weights; {limit} fit"),
        ]
    residuals, rows = format_size(memory.residual_bytes), format_size(memory.row_bytes)
    sweeps = f"in sweeps of about {memory.sweep_tokens:,} tokens"
    return [
        ("runs", f"a layer at a time on {memory.device} of this machine, {sweeps}"),
        (
            "memory",
            f"{weights} of weights and {residuals} of residuals; {limit} fit. {rows} of rows on the host",
        ),
    ]


def _advice(job: Job, planned: "Plan") -> list[str]:
    chosen = job.capture.store != "auto" or (job.model is not None and job.model.dtype != "auto")
    by_default = any(hook.store is None for hook in job.capture.hooks) and not chosen
    if by_default and any(hook.store == "float32" and hook.width > 1 for hook in planned.hooks.values()):
        return [
            "the checkpoint is float32, so rows are stored as float32, which doubles the output. "
            "capture.store=bfloat16 halves it, and model.dtype=bfloat16 also halves the weights."
        ]
    return []
