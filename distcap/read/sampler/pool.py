"""The memory that batches are drawn into."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SPARE_BUFFERS = 2


class BufferPool:
    """Reuses the memory of batches, of at most `rows` rows each, that the caller has released.

    Left to malloc, each large batch is mapped and zeroed anew, and freed ones pile up in the threads' arenas.
    """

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


def _give_back(reference: weakref.ref[BufferPool], memory: memoryview) -> None:
    if (pool := reference()) and len(pool._spare) < _SPARE_BUFFERS:
        pool._spare.append(memory)
