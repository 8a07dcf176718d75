"""The model with its adapter and splice, which learns from the same model with both switched off."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distcap.format.shard.sample import Sample
from distcap.model.capture.inputs.layout import PaddedLayout
from distcap.model.capture.inputs.tokens import TokenBatch
from distcap.model.capture.predictions import COMPARED_SITES, comparisons, predicting_rows
from distcap.model.sae.splice import Splice
from distcap.model.sites.forward import run_to_hooks
from distcap.model.sites.points import Point
from distcap.model.sites.structure import Head
from distcap.recipes.adapt.lora import Lora


class Student(nn.Module):
    """It holds the adapted layers alone as submodules, so data parallelism copies and watches no others."""

    def __init__(
        self, model: nn.Module, head: Head, splice: Splice, lora: Lora, device: torch.device
    ) -> None:
        super().__init__()
        self.adapted = lora.layers
        self.lora, self._splice, self._head, self._device = lora, splice, head, device
        # Not a submodule, so it stays in evaluation mode: the model's dropout would add noise to the teacher.
        self._model: nn.Module
        object.__setattr__(self, "_model", model)

    def forward(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """The sums of COMPARED_SITES over all tokens; in training, a number whose gradient is the KL's."""
        batch = TokenBatch(samples, PaddedLayout(samples))
        with torch.no_grad(), self.lora.disabled():
            base = self._predicting(batch)
        with torch.set_grad_enabled(self.training):
            with batch.spliced(self._model, self._splice):
                spliced = self._predicting(batch)
            # Backpropagate each chunk through the head at once, so that one chunk's logits are in memory.
            detached = spliced.detach().requires_grad_(self.training)
            sums, gradient = (
                base.new_zeros(len(COMPARED_SITES), dtype=torch.float32),
                torch.zeros_like(detached),
            )
            for chunk in comparisons(self._model, self._head, base, detached, batch):
                sums += chunk.detach().sum(0)
                if self.training:
                    gradient += torch.autograd.grad(chunk[:, COMPARED_SITES.index("kl")].sum(), detached)[0]
            return sums, (spliced * gradient).sum()

    def _predicting(self, batch: TokenBatch) -> Tensor:
        found: dict[str, Tensor] = {}
        points = {"kl": Point(self._head.path, "input")}
        run_to_hooks(self._model, batch.inputs(self._device), points, found.__setitem__)
        return predicting_rows("kl", found["kl"], batch)
