"""Reads a process's place among its launcher's from the environment.

accelerate's own PartialState says "0 of 1" in every CPU rank, and would join a process group.
"""

from collections.abc import Mapping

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
