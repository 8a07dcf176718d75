"""Log-probabilities from the head's input, a few rows at a time: a whole batch's would take gigabytes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from distcap.model.capture.inputs.adapter import TokenSelection
from distcap.model.sites.structure import Head

_PIECE_ELEMENTS = {"cpu": 2**23}
_ACCELERATOR_PIECE_ELEMENTS = 2**26


def log_probabilities(model: nn.Module, head: Head, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """For `[rows, width]`, yields some of the rows with their float32 `[piece, vocabulary]`."""
    projection = model.get_submodule(head.path)
    elements = _PIECE_ELEMENTS.get(hidden.device.type, _ACCELERATOR_PIECE_ELEMENTS)
    step = max(1, elements // head.vocabulary)
    for start in range(0, len(hidden), step):
        piece = slice(start, start + step)
        logits = projection(hidden[piece])
        for op, constants in head.finish:
            logits = getattr(torch, op)(logits, *constants)
        yield piece, logits.log_softmax(-1, dtype=torch.float32)


def losses(model: nn.Module, head: Head, hidden: Tensor, selection: TokenSelection) -> Tensor:
    """`[distinct, 1]`: -log p of each chosen token, and 0 for a sequence's first, which nothing predicts."""
    before, tokens, first = selection.targets
    pieces = log_probabilities(model, head, hidden.index_select(0, before.on(hidden.device)))
    loss = -torch.cat([scores.gather(1, tokens.on(scores.device)[rows, None]) for rows, scores in pieces])
    return loss.masked_fill(first.on(loss.device)[:, None], 0)


def likeliest(model: nn.Module, head: Head, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids of the `k` likeliest next tokens, each `[rows, k]`."""
    tops = [scores.topk(k) for _, scores in log_probabilities(model, head, hidden)]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])
