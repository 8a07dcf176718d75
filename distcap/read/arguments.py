"""Checks what callers pass to the reader, so that a mistake is refused at the call that makes it."""

import contextlib
import math
import numbers
import operator
import os
from collections.abc import Iterator
from typing import Any

import psutil

from distcap.errors import DistcapError
from distcap.job.launcher import launcher_rank
from distcap.job.quantities import format_size, parse_size


def checked_int(name: str, value: Any, minimum: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and minimum <= (number := operator.index(value)):
            return number
    raise DistcapError(f"{name}={value!r} is not allowed. It should be a whole number, {minimum} or more.")


def checked_max_norm(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1 <= float(value) < math.inf:
        raise DistcapError(
            f"max_norm={value!r} is not allowed", remedy="It is a multiple of the median norm, 1 or more."
        )
    return float(value)


def buffer_bytes(buffer: int | str) -> int:
    try:
        return parse_size(buffer)
    except ValueError as error:
        raise DistcapError(f"buffer: {error}.") from None


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return launcher_rank(os.environ)
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        raise DistcapError("rank and world_size go together. Give both, or neither to use the launcher's.")
    rank, world_size = checked_int("rank", rank, 0), checked_int("world_size", world_size, 1)
    if rank >= world_size:
        raise DistcapError(f"rank={rank} is not one of world_size={world_size}. Ranks count from 0.")
    return rank, world_size


def checked_index(count: int, index: Any, noun: str) -> int:
    """Negative indices count from the end, as in a list."""
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"{noun} {index:,} is out of range: there are {count:,}")
    return int(index % count)


def require_memory(size: int, what: str, remedy: str) -> None:
    """The kernel would grant the memory, and kill the process once it is used."""
    if size > (free := psutil.virtual_memory().available):
        raise DistcapError(
            f"there is not enough memory for {what} ({format_size(size)}, and {format_size(free)} is free)",
            remedy=remedy,
        )


@contextlib.contextmanager
def reporting_out_of_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DistcapError(f"there is not enough memory for {what} ({error}). {remedy}") from None
