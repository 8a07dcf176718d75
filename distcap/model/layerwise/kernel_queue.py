"""Keeps a sweep in step with its GPU, whose kernels run some time after they are launched."""

import torch


def compute_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class KernelQueue:
    """Off CUDA it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier: torch.cuda.Event | None = None

    def drain(self) -> None:
        if (stream := compute_stream(self._device)) is not None:
            stream.synchronize()

    def limit(self) -> None:
        """Waits for what was launched before the last call. What was launched since keeps the GPU busy.

        Otherwise a block's whole work would queue up at once, and a signal would wait for all of it.
        """
        if (stream := compute_stream(self._device)) is not None:
            earlier, self._earlier = self._earlier, stream.record_event()
            if earlier is not None:
                earlier.synchronize()
