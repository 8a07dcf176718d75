"""Chooses each sequence's next token. A draw depends on the seed, the sample's key and the step alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distcap.format.plan.model_plan import Decoding
from distcap.hashing import uniform
from distcap.job.keys.generation import GenerationKeys

_USUAL_NUCLEUS = 512
"""Sorting a whole vocabulary can take as long as a small model's step."""


class Sampler:
    def __init__(self, keys: GenerationKeys, decoding: Decoding, seed: int) -> None:
        self._keys, self._decoding, self._seed = keys, decoding, seed

    def choose(self, logits: Tensor, seen: Tensor, keys: Sequence[str], step: int) -> Tensor:
        """From `[sequences, vocabulary]`, which it may overwrite. `seen` are each one's tokens so far."""
        scores = logits.float()
        if (penalty := self._decoding.repetition_penalty) != 1:
            seen = seen.to(scores.device)
            old = scores.gather(1, seen)
            scores.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))
        if suppressed := [index for index in self._decoding.suppressed_ids if index < scores.shape[1]]:
            scores[:, suppressed] = -torch.inf
        if not self._keys.temperature:
            return scores.argmax(1)
        tiniest = torch.finfo(scores.dtype).tiny
        scores = (scores - scores.amax(1, keepdim=True)) / max(self._keys.temperature, tiniest)
        if self._keys.top_p < 1:
            scores.masked_fill_(scores < _least_in_nucleus(scores, self._keys.top_p), -torch.inf)
        return self._draw(scores, keys, step)

    def _draw(self, scores: Tensor, keys: Sequence[str], step: int) -> Tensor:
        """By Gumbel noise, where rounding changes a draw only at a near tie. In a cumulative sum it would
        shift every boundary. A group of tokens is drawn first and then one of it, which takes little noise.
        """
        side = math.isqrt(scores.shape[1] - 1) + 1
        groups = functional.pad(scores, (0, side * side - scores.shape[1]), value=-torch.inf)
        groups = groups.view(-1, side, side)
        draws = np.stack([uniform(2 * side, self._seed, "response", key, step) for key in keys])
        outer, inner = torch.from_numpy(-np.log(-np.log(draws))).float().to(scores.device).split(side, dim=1)
        group = (groups.logsumexp(2) + outer).argmax(1)
        members = groups[torch.arange(len(groups), device=scores.device), group]
        return torch.add((members + inner).argmax(1), group, alpha=side)


def _least_in_nucleus(scores: Tensor, top_p: float) -> Tensor:
    """`[sequences, 1]`."""
    total = scores.logsumexp(1, keepdim=True)
    for count in (min(_USUAL_NUCLEUS, scores.shape[1]), scores.shape[1]):
        ranked = scores.topk(count).values
        short = (ranked - total).exp().cumsum(1) < top_p
        if not short[:, -1].any():
            break
    return ranked.gather(1, short.sum(1, keepdim=True).clamp_max(count - 1))
