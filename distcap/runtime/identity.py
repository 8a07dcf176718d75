"""A rank's share of the job and its place on its node, from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from distcap.errors import DistcapError
from distcap.job.launcher import launcher_rank, number_in, started_by_launcher, started_by_srun
from distcap.model.loading.placement import LocalRank


@dataclass(frozen=True)
class Identity:
    rank: int = 0
    world_size: int = 1
    task: int = 0
    tasks: int = 1
    local: LocalRank = field(default_factory=LocalRank)

    @property
    def share(self) -> int:
        return self.task * self.world_size + self.rank

    @property
    def shares(self) -> int:
        return self.tasks * self.world_size

    @property
    def prefix(self) -> str:
        """What this rank's messages begin with."""
        task = [f"task {self.task} of {self.tasks}"] if self.tasks > 1 else []
        rank = [f"rank {self.rank} of {self.world_size}"] if self.world_size > 1 else []
        return f"{', '.join(task + rank)}: " if task or rank else ""


def identify(environ: Mapping[str, str], task: str | None = None) -> Identity:
    """`task` is the value of `--task`."""
    numbering = _array_task(environ) if task is None else _given_task(task)
    return Identity(*launcher_rank(environ), *numbering, _local_rank(environ))


def _given_task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if match is None or int(match[1]) >= int(match[2]):
        raise DistcapError(
            f"{text!r} is not I/N with I from 0 to N - 1. The first of 8 is 0/8.", key="--task"
        )
    return int(match[1]), int(match[2])


def _array_task(environ: Mapping[str, str]) -> tuple[int, int]:
    if not environ.get("SLURM_ARRAY_TASK_ID"):
        return 0, 1
    this, count, low, high = (
        number_in(environ, f"SLURM_ARRAY_TASK_{n}", 0) for n in ("ID", "COUNT", "MIN", "MAX")
    )
    ids = range(low, high + 1, number_in(environ, "SLURM_ARRAY_TASK_STEP", 1) or 1)
    if len(ids) != count or this not in ids:
        raise DistcapError(
            f"this SLURM array's {count} task ids, from {low} to {high}, are not evenly spaced, so "
            "they do not say how the job is divided. Pass --task $SLURM_ARRAY_TASK_ID/N, where N counts all "
            "the job's tasks."
        )
    return ids.index(this), count


def _local_rank(environ: Mapping[str, str]) -> LocalRank:
    if started_by_launcher(environ):
        return LocalRank(number_in(environ, "LOCAL_RANK", 0), number_in(environ, "LOCAL_WORLD_SIZE", 1))
    if not started_by_srun(environ):
        return LocalRank()
    # Such as "2(x3),1": two tasks on each of three nodes, then one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    index, node = number_in(environ, "SLURM_LOCALID", 0), number_in(environ, "SLURM_NODEID", 0)
    count = per_node[node] if node < len(per_node) else index + 1
    cpus = number_in(environ, "SLURM_CPUS_ON_NODE", 0) // count
    # Such as "a100:2". sbatch and salloc set it, and srun's own --gpus-per-task does not.
    asked = sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", environ.get("SLURM_GPUS_PER_TASK", ""))))
    return LocalRank(
        index, count, cpus or None, asked or number_in(environ, "SLURM_GPUS_ON_NODE", 0) // count
    )
