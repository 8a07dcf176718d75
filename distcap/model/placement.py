"""Which of a node's GPUs, cores and memory belong to a rank."""

from collections.abc import Mapping
from dataclasses import dataclass

from distcap.errors import DistcapError

_BATCH_ROOM_SHARE = 0.15
_LEAST_BATCH_ROOM = 2 * 2**30
_HOST_SHARE = 0.7
_PRODUCTS_A_WRITTEN_BYTE = 50  # A core multiplies by this many weights in the time that it writes a byte.


@dataclass(frozen=True)
class Seat:
    """A rank's place on its node."""

    local_rank: int = 0
    local_ranks: int = 1


def gpus_of(seat: Seat, gpus: int) -> range:
    """The GPUs that a rank's device map may use. No other rank of the node has any of them."""
    if 0 < gpus < seat.local_ranks:
        raise DistcapError(
            f"run.device_map: this node has {gpus} GPUs for {seat.local_ranks} ranks, and each needs its "
            f"own. Start at most {gpus} ranks a node."
        )
    return range(seat.local_rank * gpus // seat.local_ranks, (seat.local_rank + 1) * gpus // seat.local_ranks)


def threads_of(seat: Seat, cores: int) -> int:
    """The same for each rank of a node, since the number of threads can change a sum's rounding."""
    return max(1, cores // seat.local_ranks)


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
        raise DistcapError(f"{key}: {device!r} is not a device. Use a GPU's number, cpu or disk.")
    if int(number) >= len(gpus):
        raise DistcapError(f"{key}: there is no GPU {number}; this rank has {len(gpus)}, numbered from 0.")
    return gpus[int(number)]


def memory_budgets(
    seat: Seat, gpus: range, free: Mapping[int, int], free_host: int, limits: Mapping[str, int]
) -> dict[int | str, int]:
    """The bytes of weights that each device may take. The job's own limits stand as they are."""
    budgets: dict[int | str, int] = {
        gpu: max(0, free[gpu] - max(_LEAST_BATCH_ROOM, int(free[gpu] * _BATCH_ROOM_SHARE))) for gpu in gpus
    }
    budgets["cpu"] = int(free_host * _HOST_SHARE) // seat.local_ranks
    return budgets | {own_device("run.max_memory", device, gpus): size for device, size in limits.items()}
