"""Writes the responses of one batch of prompts, under the job's splice and edits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from distcap.errors import DistcapError
from distcap.format.plan.data_plan import TokenPlan
from distcap.format.row_selection import RowSelection
from distcap.format.shard.responses import Responses
from distcap.format.shard.sample import Sample
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.layout import OnDevices
from distcap.model.generation.endings import Decode, Endings
from distcap.model.generation.sampling import Sampler
from distcap.model.generation.steps import Steps, Way
from distcap.model.loading.meta_model import rotary_switch_of

# cuDNN builds a plan for each new shape, and every step has one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Generator:
    def __init__(self, hooked: HookedModel, tokens: TokenPlan, rows: RowSelection, decode: Decode) -> None:
        keys, decoding = hooked.job.generation, hooked.plan.decoding
        assert keys is not None and decoding is not None
        self._hooked, self._tokens, self.new_tokens = hooked, tokens, keys.max_new_tokens
        self.rotary_switch = rotary_switch_of(hooked.model)
        self._sampler = Sampler(keys, decoding, hooked.job.seed)
        self._endings = Endings(decoding.end_ids, keys.stop, decode)
        self._responses = Responses(rows, tokens.special_ids)

    @contextmanager
    def settings(self) -> Iterator[None]:
        """For every pass that uses a cache."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self._hooked.device.type == "cuda":
                stack.enter_context(sdpa_kernel(_ATTENTION))
            if self._hooked.job.run.compile:  # With a cache, each block would be compiled anew.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def respond(self, samples: Sequence[Sample], way: Way, advanced: Callable[[float], None]) -> list[Sample]:
        """The samples with responses in place of their stand-ins. `advanced` often hears of tokens done."""
        steps = Steps(self._hooked, [sample.prompt for sample in samples], self.new_tokens, way)
        masks = self._edit_masks(samples, steps)
        sequences = [sample.prompt.tolist() for sample in samples]
        active, done = list(range(len(samples))), dict[int, Sample]()
        for step in range(self.new_tokens):
            if step and steps.end == self.rotary_switch + 1:
                steps.forget()  # From here on, the earlier tokens are rotated differently too.
            with self.settings():
                logits = steps.logits(partial(self._pass, steps, masks, active, advanced))
                chosen = self._choose(logits, steps, [samples[number] for number in active], step)
                steps.append(chosen)
                advanced(len(active) + (0 if step else sum(map(len, sequences))))
                for number, token in zip(active, chosen, strict=True):
                    sequences[number].append(token)
                    if answered := self._if_finished(samples[number], sequences[number]):
                        done[number] = answered
                going_on = [row for row, number in enumerate(active) if number not in done]
                if not going_on:
                    break
                if len(going_on) < len(active):
                    steps.keep(going_on)
                    active = [active[row] for row in going_on]
        return [done[number] for number in range(len(samples))]

    def _choose(self, logits: torch.Tensor, steps: Steps, samples: Sequence[Sample], step: int) -> list[int]:
        logits = logits[:, : self._tokens.vocab_size]  # A head is often padded with ids that are no tokens.
        is_finite = logits.amax(1).isfinite()
        seen = torch.from_numpy(steps.tokens[:, : steps.end])
        tokens = self._sampler.choose(logits, seen, [sample.key for sample in samples], step)
        chosen: list[int] = tokens.where(is_finite, -1).tolist()
        if -1 in chosen:
            raise DistcapError(
                f"the logits are not finite at token {step} of the response to "
                f"{samples[chosen.index(-1)].origin()}",
                key="generation",
                remedy="Set model.dtype=float32 or bfloat16, and check the scale of any edit.",
            )
        return chosen

    def _if_finished(self, sample: Sample, tokens: list[int]) -> Sample | None:
        start = len(sample.prompt)
        if (finish := self._endings.finish(tokens, start, start + self.new_tokens)) is None:
            return None
        text = self._endings.text(tokens, start, finish)
        return self._responses.answered(sample, tokens[start:], text, finish)

    def _edit_masks(self, samples: Sequence[Sample], steps: Steps) -> NDArray[np.bool_]:
        """`[edits, sequences, columns]`, as if no response had a special token."""
        edits = self._hooked.edits
        selections = [edit.selection for edit in edits.each] if edits else []
        masks = np.zeros((len(selections), *steps.tokens.shape), bool)
        for mask, selection in zip(masks, selections, strict=True):
            for row, sample, start in zip(mask, samples, steps.starts, strict=True):
                row[start:] = selection.mask(sample)
        return masks

    @contextmanager
    def _pass(
        self,
        steps: Steps,
        masks: NDArray[np.bool_],
        active: list[int],
        advanced: Callable[[float], None],
        fed: slice,
    ) -> Iterator[None]:
        hooked = self._hooked
        with ExitStack() as stack:
            if hooked.edits or hooked.splice:
                ordinary = ~np.isin(steps.tokens[:, fed], self._tokens.special_ids).ravel()
            if hooked.edits:
                places = [
                    OnDevices(
                        mask[active, fed].ravel() & (ordinary | (edit.selection.positions != "content"))
                    ).on
                    for edit, mask in zip(hooked.edits.each, masks, strict=True)
                ]
                stack.enter_context(hooked.edits.applied(hooked.model, places))
            if hooked.splice:
                cells = OnDevices(np.flatnonzero(ordinary | hooked.splice.replaces_special))
                stack.enter_context(hooked.splice.applied(hooked.model, cells.on))
            yield
        advanced(0)
