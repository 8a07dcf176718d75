"""Brings a batch's tensors to the host. From CUDA the copies run beside the next batch's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class CopyStream:
    """One GPU's copies into pinned memory, on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def start(self, tensor: Tensor) -> Tensor:
        # torch's pinned allocator is the pool of buffers. It reuses a block only once the copy into it
        # is over and its tensor is gone, and the writer's NumPy views keep that tensor alive.
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            host.copy_(tensor, non_blocking=True)
        # Without this, the next kernel could be given the tensor's memory while it is still being read.
        tensor.record_stream(self._stream)
        return host

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the copies started so far."""
        event = torch.cuda.Event(blocking=True)  # The writer sleeps on it, and spins no core.
        event.record(self._stream)

        def wait() -> None:
            # A new thread starts on GPU 0, where its first call of CUDA would open a context for every rank.
            with torch.cuda.device(self._device):
                event.synchronize()

        return wait


def has_copy_stream(device: torch.device) -> bool:
    return device.type == "cuda"


class Transfer:
    """The copies of one batch."""

    def __init__(self, streams: dict[torch.device, CopyStream]) -> None:
        """`streams` outlives the batch, and gains a stream for each new GPU."""
        self._streams = streams
        self._used: set[torch.device] = set()
        self.nbytes = 0

    def send(self, tensor: Tensor) -> NDArray[Any]:
        """The array has its values only after the waits. Nothing may write to the tensor from now on."""
        device = tensor.device
        if not has_copy_stream(device):
            self.nbytes += tensor.nbytes
            return tensor.cpu().numpy()
        if device not in self._streams:
            self._streams[device] = CopyStream(device)
        self._used.add(device)
        self.nbytes += 1 << (tensor.nbytes - 1).bit_length()  # Pinned blocks come in powers of two.
        return self._streams[device].start(tensor).numpy()

    def waits(self) -> list[Callable[[], None]]:
        return [self._streams[device].mark() for device in self._used]
