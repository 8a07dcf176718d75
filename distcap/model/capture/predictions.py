"""Log-probabilities from the head's input, a few rows at a time: a whole batch's would take gigabytes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from distcap.model.capture.inputs.tokens import TokenBatch
from distcap.model.sites.structure import Head

COMPARED_SITES = ("loss", "base_loss", "kl")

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


def losses(model: nn.Module, head: Head, hidden: Tensor, batch: TokenBatch) -> Tensor:
    """`[distinct, 1]`: -log p of each chosen token, and 0 for a sequence's first, which nothing predicts."""
    before, tokens, first = batch.targets
    pieces = log_probabilities(model, head, hidden.index_select(0, before.on(hidden.device)))
    loss = -torch.cat([scores.gather(1, tokens.on(scores.device)[rows, None]) for rows, scores in pieces])
    return loss.masked_fill(first.on(loss.device)[:, None], 0)


def likeliest(model: nn.Module, head: Head, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids of the `k` likeliest next tokens, each `[rows, k]`."""
    tops = [scores.topk(k) for _, scores in log_probabilities(model, head, hidden)]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])


def predicting_rows(name: str, hidden: Tensor, batch: TokenBatch) -> Tensor:
    """Of the head's input, the row before each chosen token."""
    return batch.flat(name, hidden).index_select(0, batch.targets[0].on(hidden.device))


def comparisons(
    model: nn.Module, head: Head, base: Tensor, spliced: Tensor, batch: TokenBatch
) -> Iterator[Tensor]:
    """From both passes' predicting rows, `[piece, 3]` of COMPARED_SITES for the chosen tokens, in order.

    All three are 0 for a sequence's first token, which nothing predicts.
    """
    _, tokens, first = batch.targets
    pieces = (log_probabilities(model, head, hidden) for hidden in (base, spliced))
    for (rows, expected), (_, got) in zip(*pieces, strict=True):
        device = got.device
        token = tokens.on(device)[rows, None]
        kl = (expected.exp() * (expected - got)).sum(1, keepdim=True)
        columns = torch.cat([-got.gather(1, token), -expected.gather(1, token), kl], dim=1)
        yield columns.masked_fill(first.on(device)[rows, None], 0)
