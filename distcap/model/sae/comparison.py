"""Compares the predictions of a spliced pass with those of an untouched one, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from distcap.model.capture.inputs.adapter import TokenSelection
from distcap.model.capture.predictions import log_probabilities
from distcap.model.sites.structure import Head

COMPARED = ("loss", "base_loss", "kl")


def predicting_rows(name: str, hidden: Tensor, selection: TokenSelection) -> Tensor:
    """Of the head's input, the row before each chosen token."""
    return selection.flat(name, hidden).index_select(0, selection.targets[0].on(hidden.device))


def comparisons(
    model: nn.Module, head: Head, base: Tensor, spliced: Tensor, selection: TokenSelection
) -> Iterator[Tensor]:
    """From both passes' predicting rows, `[piece, 3]` of COMPARED for the chosen tokens, in order.

    All three are 0 for a sequence's first token, which nothing predicts.
    """
    _, tokens, first = selection.targets
    pieces = (log_probabilities(model, head, hidden) for hidden in (base, spliced))
    for (rows, expected), (_, got) in zip(*pieces, strict=True):
        device = got.device
        token = tokens.on(device)[rows, None]
        kl = (expected.exp() * (expected - got)).sum(1, keepdim=True)
        columns = torch.cat([-got.gather(1, token), -expected.gather(1, token), kl], dim=1)
        yield columns.masked_fill(first.on(device)[rows, None], 0)
