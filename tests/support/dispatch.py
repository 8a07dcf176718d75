"""Counts what a pass asks of torch, with the meta device standing for a GPU."""

import sys
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distcap.model.capture.transfer import Transfer


@dataclass
class Counts:
    passes: int = 0
    operations: int = 0
    ours: int = 0
    """Those that lay out a batch, and that choose, encode and sum its rows."""
    copies: int = 0


def _is_ours():
    frame = sys._getframe(2)
    while frame and not (name := frame.f_globals["__name__"]).startswith(("distcap.", "transformers.")):
        frame = frame.f_back
    return not name.startswith(("transformers.", "distcap.model.kernels."))


def count_pass(capturer, samples):
    """Over all of the samples' batches. On the meta device, the batches are not copied."""
    counts, real_send = Counts(), Transfer.send

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
            counts.operations += 1
            counts.ours += _is_ours()
            return op(*args, **kwargs or {})

    def send(transfer, tensor):
        counts.copies += 1
        return (
            torch.empty_like(tensor, device="cpu").numpy() if tensor.is_meta else real_send(transfer, tensor)
        )

    with mock.patch.object(Transfer, "send", send), Counter():
        counts.passes = sum(1 for _ in capturer.capture(samples))
    return counts
