"""`distcap adapt`: trains LoRA adapters that fit a model to a spliced SAE."""

import os
import sys
from typing import TYPE_CHECKING

from distcap.cli.arguments import JobArguments, job_from
from distcap.cli.printing import say, say_table, set_rank_prefix, warn
from distcap.errors import Stopped
from distcap.job.secrets import redacted
from distcap.runtime.identity import identify
from distcap.runtime.signals import stop_on_signals

if TYPE_CHECKING:
    from distcap.recipes.adapt.records import AdapterResult, Evaluation


def adapt(arguments: JobArguments = None) -> None:
    """Train LoRA adapters so that the model with an SAE spliced in matches the model without."""
    try:
        with stop_on_signals(exiting=True) as stop:
            from distcap.recipes.adapt.running import run_adapt

            # In a SLURM array, each task runs a whole job of its own, such as one LoRA rank of a sweep.
            identity = identify(os.environ, task="0/1")
            set_rank_prefix(identity.prefix)
            job = job_from(arguments)
            results = run_adapt(job, identity, stop, _say_evaluation)
    except Stopped as stopped:
        warn(f"{stopped}. Training so far is kept; run the same command again to go on.")
        sys.exit(stopped.exit_code)
    if identity.rank == 0:
        _say_results(results, redacted(job.output).rstrip("/"))


def _say_evaluation(lora_rank: int, point: "Evaluation") -> None:
    warn(
        f"LoRA rank {lora_rank}, step {point.step:,} ({point.tokens:,} tokens): "
        f"validation KL {point.kl:.4g}, cross-entropy increase {point.cross_entropy_increase:.4g}"
    )


def _say_results(results: dict[int, "AdapterResult"], output: str) -> None:
    def row(lora_rank: int, result: "AdapterResult") -> tuple[object, ...]:
        before = result.validation_curve[0]
        increase = f"{before.cross_entropy_increase:.4f} -> {result.cross_entropy_increase:.4f}"
        kl = f"{before.kl:.4f} -> {result.kl:.4f}"
        return lora_rank, f"{result.base_loss:.4f}", increase, kl, f"{output}/{result.adapter}"

    header = ("LoRA rank", "base loss", "cross-entropy increase", "KL", "adapter")
    say_table([row(*item) for item in results.items()], header)
    say(f"\nThe curves are in {output}/results.json.")
