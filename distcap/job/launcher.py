"""Reads a process's place among its launcher's from the environment.

accelerate's own PartialState says "0 of 1" in every CPU rank, and would join a process group.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

from distcap.errors import DistcapError


def number_in(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise DistcapError(
            f"the environment variable {name} is {text!r}, not a whole number. Mend or unset it."
        )
    return int(text) if text else default


def started_by_launcher(environ: Mapping[str, str]) -> bool:
    """By accelerate or torchrun. Their ranks all inherit one SLURM_PROCID, so they come first."""
    return bool(environ.get("RANK") and environ.get("WORLD_SIZE"))


def started_by_srun(environ: Mapping[str, str]) -> bool:
    """A batch script's own process has SLURM_PROCID and SLURM_NTASKS too, but is in no step."""
    return not started_by_launcher(environ) and bool(environ.get("SLURM_STEP_NUM_TASKS"))


def launcher_rank(environ: Mapping[str, str]) -> tuple[int, int]:
    """The rank and the world size."""
    if started_by_launcher(environ):
        names = "RANK", "WORLD_SIZE"
    elif started_by_srun(environ):
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    else:
        return 0, 1
    rank, world_size = number_in(environ, names[0], 0), number_in(environ, names[1], 1)
    if rank >= world_size:
        raise DistcapError(f"{names[0]} is {rank}, but {names[1]} is {world_size}. Ranks count from 0.")
    return rank, world_size


def users_omp_threads(environ: Mapping[str, str]) -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that accelerate and torchrun set where the user set none."""
    first = environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # A list is for nested regions.
    threads = int(first) if first.isdecimal() else 0  # OpenMP itself warns of anything else.
    if threads != 1 or not _is_under_a_launcher(environ):
        return threads or None
    with suppress(psutil.Error):
        at_launch = psutil.Process(os.getppid()).environ()  # As it was started, without what it set itself.
        if "OMP_NUM_THREADS" in at_launch and not _is_under_a_launcher(at_launch):
            return 1
    return None


def _is_under_a_launcher(environ: Mapping[str, str]) -> bool:
    """accelerate gives a lone process no RANK."""
    return started_by_launcher(environ) or "ACCELERATE_DYNAMO_MODE" in environ
