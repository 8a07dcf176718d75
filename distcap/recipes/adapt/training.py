"""Trains one adapter: its steps, its evaluations, and its checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from distcap.errors import DistcapError, Stopped
from distcap.format.shard.sample import Sample
from distcap.job.keys.adapt import AdaptKeys
from distcap.recipes.adapt.batches import TrainingBatches
from distcap.recipes.adapt.output import AdaptOutput
from distcap.recipes.adapt.ranks import RankGroup
from distcap.recipes.adapt.records import DataPosition, Evaluation, TrainingState
from distcap.recipes.adapt.student import Student

Announce = Callable[[int, Evaluation], None]
"""Gets the LoRA rank and each of its evaluations, on the first rank only."""


class Training:
    def __init__(
        self,
        keys: AdaptKeys,
        lora_rank: int,
        student: Student,
        batches: TrainingBatches,
        ranks: RankGroup,
        output: AdaptOutput,
    ) -> None:
        self._keys, self._lora_rank, self._student = keys, lora_rank, student
        self._batches, self._ranks, self._output = batches, ranks, output
        self._weights = student.lora.weights
        self._optimizer = torch.optim.AdamW(self._weights.values(), lr=keys.lr)
        self._state = self._restored()
        # Ranks that began at different steps would sum the gradients of different batches, and then hang.
        if not (ranks.agree_on(lora_rank) and ranks.agree_on(self._state.step)):
            raise DistcapError(
                f"the ranks find different checkpoints in {output.folder.name}. "
                "Move it to storage that every node shares, and run the command again."
            )
        self._parallel = ranks.accelerator.prepare_model(student.train(), device_placement=False)

    def run(self, announce: Announce) -> TrainingState:
        """Goes once through the training split. A signal ends it with Stopped, after a checkpoint."""
        try:
            with closing(self._batches.read("train", self._state.place)) as stream:
                for batch, position in stream:
                    if self._state.step % self._keys.eval_every == 0:
                        self._evaluate(announce)
                    self._ranks.check_for_signals()
                    self._step(batch, position)
            self._evaluate(announce)
        except Stopped:
            self._save()
            # The launcher ends every rank as soon as one has exited.
            self._ranks.accelerator.wait_for_everyone()
            raise
        return self._state

    def _step(self, batch: Sequence[Sample], position: DataPosition) -> None:
        began, accelerator = time.monotonic(), self._ranks.accelerator
        passes = self._batches.passes(self._ranks.part_of(batch))
        # A rank that the last, smaller batch leaves idle must still take part in summing the gradients.
        scale, passes = (1, passes) if passes else (0, [batch[:1]])
        kl = 0.0
        for samples in passes:
            with nullcontext() if samples is passes[-1] else accelerator.no_sync(self._parallel):
                sums, objective = self._parallel(samples)
                (objective * scale).backward()
            kl += scale * sums[-1]
        # Only now divided, in float32: a mean's gradients would underflow inside a float16 model.
        predictions = _predictions(batch)
        for weight in self._weights.values():
            assert weight.grad is not None
            weight.grad *= self._ranks.count / predictions
        norm = float(torch.nn.utils.clip_grad_norm_(self._weights.values(), self._keys.clip))
        self._require_finite("the gradient", norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        before = self._state
        self._state = TrainingState(
            step=before.step + 1,
            tokens=before.tokens + sum(sample.length for sample in batch),
            seconds=before.seconds + time.monotonic() - began,
            place=position,
            curve=before.curve,
        )
        mean_kl = self._ranks.sums(float(kl))[0] / predictions
        accelerator.log({"train/kl": mean_kl, "train/gradient_norm": norm}, step=self._state.step)

    def _evaluate(self, announce: Announce) -> None:
        state = self._state
        if state.is_evaluated:
            return
        loss, base_loss, kl = self._validation_means()
        self._require_finite("the validation loss", loss + base_loss + kl)
        figures = {
            "base_loss": base_loss,
            "spliced_loss": loss,
            "cross_entropy_increase": loss - base_loss,
            "kl": kl,
        }
        evaluation = Evaluation(step=state.step, tokens=state.tokens, **figures)
        self._state = state.model_copy(update={"curve": [*state.curve, evaluation]})
        self._save()
        self._ranks.accelerator.log({f"validation/{name}": x for name, x in figures.items()}, step=state.step)
        if self._ranks.is_first:
            announce(self._lora_rank, evaluation)

    def _validation_means(self) -> list[float]:
        totals, predictions = torch.zeros(3, dtype=torch.float64), 0
        self._student.eval()
        try:
            with closing(self._batches.read("validation", DataPosition())) as stream:
                for batch, _ in stream:
                    self._ranks.check_for_signals()
                    predictions += _predictions(batch)
                    for samples in self._batches.passes(self._ranks.part_of(batch)):
                        totals += self._student(samples)[0].cpu()
        finally:
            self._student.train()
        return [total / predictions for total in self._ranks.sums(*totals.tolist())]

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise DistcapError(
                f"{what} is not finite after {self._state.step:,} steps of LoRA rank {self._lora_rank}. "
                "Check the SAE's weights; or, in a new output, lower adapt.lr or set model.dtype=float32."
            )

    def _save(self) -> None:
        if not self._ranks.is_first:
            return
        tensors: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            parts = {"weight": weight, **self._optimizer.state.get(weight, {})}
            tensors |= {f"{name}/{part}": tensor.detach().cpu() for part, tensor in parts.items()}
        self._output.save_checkpoint(self._lora_rank, tensors, self._state)

    def _restored(self) -> TrainingState:
        found = self._output.find_checkpoint(self._lora_rank)
        if found is None:
            return TrainingState()
        tensors, state = found
        by_weight: dict[str, dict[str, Tensor]] = {name: {} for name in self._weights}
        for key, tensor in tensors.items():
            name, _, part = key.rpartition("/")
            by_weight[name][part] = tensor
        for name, weight in self._weights.items():
            weight.data.copy_(by_weight[name].pop("weight"))
        moments = {number: parts for number, parts in enumerate(by_weight.values()) if parts}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        return state


def _predictions(batch: Sequence[Sample]) -> int:
    return sum(sample.length - 1 for sample in batch)
