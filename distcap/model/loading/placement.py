"""Which of a node's GPUs, cores and memory belong to a rank."""

from collections.abc import Mapping
from dataclasses import dataclass

from distcap.errors import DistcapError

_BATCH_ROOM_FRACTION = 0.15
LEAST_BATCH_ROOM = 2 * 2**30
_HOST_FRACTION = 0.7
_PRODUCTS_A_WRITTEN_BYTE = 50  # A core multiplies by this many weights in the time that it writes a byte.


@dataclass(frozen=True)
class LocalRank:
    """A rank's place on its node."""

    index: int = 0
    count: int = 1
    cpus_each: int | None = None
    """What srun gave each task, like `gpus_each`. A task may see only those, or the whole node's."""
    gpus_each: int = 0

    def among(self, visible_gpus: int) -> "LocalRank":
        """Its place among the ranks that see the same GPUs as it does."""
        return LocalRank() if 0 < visible_gpus <= self.gpus_each else self


def gpus_of(local: LocalRank, gpus: int) -> range:
    """The GPUs that a rank's device map may use. No other rank of the node has any of them."""
    local = local.among(gpus)
    if 0 < gpus < local.count:
        raise DistcapError(
            f"this node has {gpus} GPUs for {local.count} ranks, and each needs its own",
            key="run.device_map",
            remedy=f"Start at most {gpus} ranks a node.",
        )
    return range(local.index * gpus // local.count, (local.index + 1) * gpus // local.count)


def cores_of(local: LocalRank, cores: int, affinity: int) -> int:
    """The same for each rank of a node, since the number of threads can change a sum's rounding."""
    own = affinity // local.count if local.cpus_each is None else min(affinity, local.cpus_each)
    return max(1, min(own, cores // local.count))


def beside_the_writer(threads: int, weights: int, row_bytes: int) -> int:
    """One less where the writer needs a core, since torch's threads wait for the one that it displaces."""
    writing, computing = row_bytes * _PRODUCTS_A_WRITTEN_BYTE, weights
    return threads - 1 if threads > 1 and writing * (threads - 1) > computing else threads


def own_device(key: str, device: int | str, gpus: range) -> int | str:
    """In a job, GPU numbers count within a rank's own set, so that one map serves every rank."""
    number = str(device).removeprefix("cuda:")
    if number in ("cpu", "disk", "mps"):
        return number
    if not number.isdigit():
        raise DistcapError(f"{device!r} is not a device", key=key, remedy="Use a GPU's number, cpu or disk.")
    if int(number) >= len(gpus):
        raise DistcapError(f"there is no GPU {number}; this rank has {len(gpus)}, numbered from 0.", key=key)
    return gpus[int(number)]


def batch_room(memory: int) -> int:
    return max(LEAST_BATCH_ROOM, int(memory * _BATCH_ROOM_FRACTION))


def memory_budgets(
    local: LocalRank, gpus: range, free: Mapping[int, int], free_host: int, limits: Mapping[str, int]
) -> dict[int | str, int]:
    """The bytes of weights that each device may take. The job's own limits stand as they are."""
    budgets: dict[int | str, int] = {gpu: max(0, free[gpu] - batch_room(free[gpu])) for gpu in gpus}
    budgets["cpu"] = int(free_host * _HOST_FRACTION) // local.count
    return budgets | {own_device("run.max_memory", device, gpus): size for device, size in limits.items()}
