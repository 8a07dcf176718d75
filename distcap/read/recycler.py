"""Reuses the memory of batches that the caller has let go of.

Left to malloc, each large batch is mapped and zeroed anew, and freed ones pile up in the threads' arenas.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SPARES = 2


class Recycler:
    """For selections of at most `rows` rows from arrays of one kind."""

    def __init__(self, rows: int, row_bytes: int) -> None:
        self._bytes = rows * row_bytes
        self._spare: list[memoryview] = []

    def take(self, source: NDArray[Any], which: NDArray[np.int64]) -> NDArray[Any]:
        """`source[which]`, in memory that is the caller's for as long as any view or tensor of it lives."""
        memory = self._spare.pop() if self._spare else np.empty(self._bytes, np.uint8).data
        # Views of an array that was made from a buffer keep that very array alive.
        owner = np.frombuffer(memory, source.dtype, len(which) * source.shape[1])
        weakref.finalize(owner, _give_back, weakref.ref(self), memory).atexit = False
        # Any mode but the default writes straight to `out`.
        return source.take(which, axis=0, out=owner.reshape(len(which), -1), mode="clip")


def _give_back(home: weakref.ref[Recycler], memory: memoryview) -> None:
    if (recycler := home()) and len(recycler._spare) < _SPARES:
        recycler._spare.append(memory)
