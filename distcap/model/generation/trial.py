"""At start-up: finds the fastest way of generating whose logits are those of the plain model."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.errors import DistcapError
from distcap.job.secrets import one_line
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.checks.rounding import allowance_of
from distcap.model.generation.steps import Steps, Way
from distcap.model.sites.forward import call_model
from distcap.model.sites.points import output_tensors
from distcap.model.tolerance import excess, row_errors

_log = logging.getLogger(__name__)

_LENGTH, _STEPS, _COLUMNS = 16, 3, 8
_HOW: dict[Way, str] = {
    "padded": "with padding and a cache",
    "equal": "with a cache",
    "uncached": "as it is loaded",
}
_PLAINER: dict[Way, str] = {
    "padded": "only prompts of one length will share a batch",
    "equal": "each new token will take a pass over the whole sequence",
}


class GenerationTrial:
    """Made before any optimisation is on. The hooks' trial never reaches the blocks that follow them."""

    def __init__(self, hooked: HookedModel, text: NDArray[Any]) -> None:
        self._hooked = hooked
        length = min(_LENGTH, hooked.plan.context or _LENGTH)
        # Not the text repeated: if all tokens are the same, a wrong mask or cache may change nothing.
        filler = np.arange(length) % (hooked.plan.vocab_size or length)
        tokens = np.concatenate([text, filler])[:length]
        self._sequences = [tokens, tokens[::-1].copy()]
        self._expected = [self._plain(tokens) for tokens in self._sequences]
        self._allowance = allowance_of(hooked, partial(self._plain, self._sequences[0]))

    def way(self) -> Way:
        for way, plainer in _PLAINER.items():
            if (problem := self._problem(way)) is None:
                return way
            _log.warning("generation: %s, so %s, which is slower.", problem, plainer)
        if problem := self._problem("uncached"):
            raise DistcapError(problem, key="generation", remedy="Try run.optimize=false.")
        return "uncached"

    @torch.inference_mode()
    def _plain(self, tokens: NDArray[Any]) -> Tensor:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._hooked.device)[None]
        output = call_model(self._hooked.model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        return _centred(output_tensors(output)[0][0])

    def _problem(self, way: Way) -> str | None:
        longest = max(len(self._sequences[0]) - _STEPS, 1)
        lengths = [longest, max(longest // 3, 1) if way == "padded" else longest]
        how = _HOW[way]
        try:
            found, expected = self._stepped(way, lengths)
        except Exception as error:
            return f"{self._hooked.name} does not run {how} ({one_line(error)})"
        # Each sequence is judged by itself, since only one of them has padding.
        for rows, plain in zip(found, expected, strict=True):
            errors, outliers = row_errors(rows - plain, plain), 1.0 if self._hooked.chooses else 0.0
            if problem := excess(errors, self._hooked.plan.dtype, self._allowance, outliers=outliers):
                return f"{how}, the logits of {self._hooked.name} differ from a plain pass's ({problem})"
        return None

    @torch.inference_mode()
    def _stepped(self, way: Way, lengths: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """Each sequence's logits, and the plain ones. The first sequence ends a step before the second."""
        prompts = [tokens[:length] for tokens, length in zip(self._sequences, lengths, strict=True)]
        steps, active = Steps(self._hooked, prompts, _STEPS, way), [0, 1]
        found: list[list[Tensor]] = [[], []]
        for step in range(_STEPS):
            if step == _STEPS - 1:
                steps.keep(active := [1])
            for number, row in zip(active, _centred(steps.logits(columns=_COLUMNS)), strict=True):
                found[number].append(row)
            steps.append([self._sequences[number][lengths[number] + step] for number in active])
        expected = [self._expected[n][lengths[n] - 1 :][: len(rows)] for n, rows in enumerate(found)]
        return list(map(torch.stack, found)), expected


def _centred(logits: Tensor) -> Tensor:
    """A shift of all logits changes no probability, and would hide a difference. Some are masked as -inf."""
    wide = logits.to("cpu", torch.float32)
    wide = wide.where(wide > -1e4, 0).where(~wide.isnan(), torch.nan)
    return wide - wide.mean(1, keepdim=True)
