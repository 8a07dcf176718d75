"""Asks the machine what it has, and settles where a rank's model goes."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from distcap.errors import DistcapError
from distcap.job.run_keys import RunKeys
from distcap.model.placement import Seat, gpus_of, memory_budgets, own_device

_log = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Placement(NamedTuple):
    device: torch.device
    """Where batches go in."""
    device_map: Literal["auto"] | dict[str, int | str] | None = None
    max_memory: dict[int | str, int] | None = None
    offload_folder: str | None = None


def place(run: RunKeys, seat: Seat) -> Placement:
    device = _device(run.device, seat, alone=run.device_map is None)
    if run.max_memory is not None and run.device_map != "auto":
        raise DistcapError("run.max_memory only guides run.device_map=auto. Set that, or leave it out.")
    if run.device_map is None:
        if run.offload_folder is not None:
            _log.warning("run.offload_folder is not used without run.device_map.")
        return Placement(device)
    if run.device.startswith("cuda:"):
        raise DistcapError(f"run.device={run.device} names one GPU, and run.device_map several. Keep one.")
    gpus = gpus_of(seat, torch.cuda.device_count() if device.type == "cuda" else 0)
    if run.device_map != "auto":
        own = {path: own_device("run.device_map", to, gpus) for path, to in run.device_map.items()}
        first = next((to for to in own.values() if to not in ("cpu", "disk")), "cpu")
        return Placement(torch.device(first), own, None, run.offload_folder)
    free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    budgets = memory_budgets(seat, gpus, free, psutil.virtual_memory().available, run.max_memory or {})
    return Placement(torch.device(gpus[0] if gpus else "cpu"), "auto", budgets, run.offload_folder)


def _device(asked: str, seat: Seat, *, alone: bool) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", asked):
        raise DistcapError(f"run.device: {asked!r} is not a device. Use auto, cpu, cuda, cuda:N or mps.")
    gpus = torch.cuda.device_count() if asked not in ("cpu", "mps") and torch.cuda.is_available() else 0
    if asked == "cpu" or (asked == "auto" and gpus == 0):
        return torch.device("cpu")
    if asked == "mps":
        if not torch.backends.mps.is_available():
            raise DistcapError("run.device: torch finds no mps device here. Use auto or cpu.")
        return torch.device("mps")
    number = int(asked[5:]) if ":" in asked else seat.local_rank % max(gpus, 1)
    if number >= gpus:
        raise DistcapError(f"run.device: there is no {asked}; torch finds {gpus} GPUs here. Use auto or cpu.")
    if alone and seat.local_ranks > (1 if ":" in asked else gpus) and gpus > 1:
        _log.warning("Several ranks share cuda:%d. One rank a GPU, with run.device=auto, is fastest.", number)
    return torch.device("cuda", number)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    with suppress(OSError, ValueError):
        quota, period = _CPU_QUOTA.read_text().split()
        cores = min(cores, -(-int(quota) // int(period)))
    return int(cores)
