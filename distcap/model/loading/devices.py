"""Asks the machine what it has, and settles where a rank's model goes."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch
from torch import nn

from distcap.errors import DistcapError
from distcap.job.keys.run import RunKeys
from distcap.job.launcher import users_omp_threads
from distcap.job.quantities import format_size
from distcap.model.loading.placement import LocalRank, cores_of, gpus_of, memory_budgets, own_device

_log = logging.getLogger(__name__)

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OFFLOAD_RATES = {"cpu": ("a PCIe link", 20 * 10**9), "disk": ("a disk", 2 * 10**9)}
_ON_OFFLOAD = "Start fewer ranks a node, or raise run.max_memory or run.batch_tokens."


class Placement(NamedTuple):
    device: torch.device
    """Where batches go in."""
    device_map: Literal["auto"] | dict[str, int | str] | None = None
    max_memory: dict[int | str, int] | None = None
    offload_folder: str | None = None
    local: LocalRank = LocalRank()


def place(run: RunKeys, local: LocalRank) -> Placement:
    device = _device(run.device, local, alone=run.device_map is None)
    if device.type == "cuda" and usable_cores(local) < 2:
        _log.warning(
            "this rank has one CPU core for reading, driving its GPU and writing, so the GPU will often "
            "wait. Give each rank two or more, as with SLURM's --cpus-per-gpu=4."
        )
    streams = run.device_map is None and run.layerwise is not False
    if run.max_memory is not None and run.device_map != "auto" and not streams:
        raise DistcapError(
            "run.max_memory only guides run.device_map=auto and run.layerwise. Set one, or leave it out."
        )
    if run.device_map is None:
        if run.offload_folder is not None:
            _log.warning("run.offload_folder is not used without run.device_map.")
        return Placement(device, local=local)
    if run.device.startswith("cuda:"):
        raise DistcapError(f"run.device={run.device} names one GPU, and run.device_map several. Keep one.")
    gpus = gpus_of(local, torch.cuda.device_count() if device.type == "cuda" else 0)
    if run.device_map != "auto":
        own = {path: own_device("run.device_map", to, gpus) for path, to in run.device_map.items()}
        first = next((to for to in own.values() if to not in ("cpu", "disk")), "cpu")
        return Placement(torch.device(first), own, None, run.offload_folder, local)
    free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    host = free_host_memory()
    budgets = memory_budgets(local, gpus, free, host, run.max_memory or {})
    if budgets["cpu"] > (own_host := host // local.count):
        _log.warning(
            "run.max_memory: cpu is lowered to the %s that this rank can have.", format_size(own_host)
        )
        budgets["cpu"] = own_host
    return Placement(torch.device(gpus[0] if gpus else "cpu"), "auto", budgets, run.offload_folder, local)


def _device(asked: str, local: LocalRank, *, alone: bool) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", asked):
        raise DistcapError(
            f"{asked!r} is not a device", key="run.device", remedy="Use auto, cpu, cuda, cuda:N or mps."
        )
    gpus = torch.cuda.device_count() if asked not in ("cpu", "mps") and torch.cuda.is_available() else 0
    if asked == "cpu" or (asked == "auto" and gpus == 0):
        return torch.device("cpu")
    if asked == "mps":
        if not torch.backends.mps.is_available():
            raise DistcapError("torch finds no mps device here", key="run.device", remedy="Use auto or cpu.")
        return torch.device("mps")
    local = local.among(gpus)
    number = int(asked[5:]) if ":" in asked else local.index % max(gpus, 1)
    if number >= gpus:
        raise DistcapError(
            f"there is no {asked}; torch finds {gpus} GPUs here", key="run.device", remedy="Use auto or cpu."
        )
    if alone and local.count > (1 if ":" in asked else gpus) and gpus > 1:
        _log.warning("Several ranks use cuda:%d. One rank a GPU, with run.device=auto, is fastest.", number)
    return torch.device("cuda", number)


def threads_asked(run: RunKeys) -> int | None:
    return users_omp_threads(os.environ) if run.threads == "auto" else run.threads


def usable_cores(local: LocalRank) -> int:
    """A rank's part of the physical cores, within its affinity and its cgroup's quota."""
    logical = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = psutil.cpu_count(logical=False) or logical
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota is written as "max", or as -1.
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores_of(local, cores, affinity)


def free_host_memory() -> int:
    """For the node's ranks together. psutil sees the whole machine, also from inside a job or a container."""
    free: int = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                # Not the whole usage, which counts cached files that the kernel would give up.
                usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / limit).read_text()) - int(usage[used]))
    return max(0, free)


def total_host_memory() -> int:
    """For the node's ranks together, within their cgroup's limit."""
    total: int = psutil.virtual_memory().total
    for group in _cgroups("memory"):
        for limit in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                total = min(total, int((group / limit).read_text()))
    return total


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups, of either version, and their ancestors: SLURM limits the job, not the task."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def warn_of_offload(model: nn.Module, placement: Placement) -> None:
    """Say which weights a device map left off the device that computes, and what that costs."""
    homes = getattr(model, "hf_device_map", {})
    sizes: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        mapped = (to for path, to in homes.items() if not path or f"{name}.".startswith(f"{path}."))
        sizes[str(next(mapped, weight.device))] += weight.nbytes
    if placement.device.type == "cpu":
        del sizes["cpu"]
    elif set(sizes) == {"cpu"}:
        _log.warning("run.device_map: no weight is on a GPU, so the model runs on the CPU. %s", _ON_OFFLOAD)
        return
    for home, (link, rate) in _OFFLOAD_RATES.items():
        if size := sizes[home]:
            _log.warning(
                f"run.device_map: {format_size(size)} of weights are offloaded to {home}, and fetched anew "
                f"for every batch: about {size / rate:.2g} s a batch over {link} of {format_size(rate)}/s. "
                f"{_ON_OFFLOAD}"
            )
