"""A few short passes at start-up, which hold batching and each optimisation to the plain model's rows."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from distcap.model.forward import one_line, run_to_hooks
from distcap.model.rounding import rounding_allowances
from distcap.model.sites.points import Point
from distcap.model.sites.residual import NO_SUM, SUMMED_SITES
from distcap.model.subject import Subject
from distcap.model.tolerance import excess, row_errors
from distcap.model.tuning.catalogue import Tuning

_log = logging.getLogger(__name__)

_LENGTHS = (40, 23, 9)
_REROUTED_SHARE = 0.1
"""Less than the shortest sequence's share of the rows, so that harm from padding still shows."""

Batching = Literal["padded", "equal", "single"]


class Trial:
    def __init__(self, subject: Subject, samples: Sequence[Sample]) -> None:
        self._subject = subject
        firsts = [samples[number % len(samples)] for number in range(len(_LENGTHS))]
        if subject.structure is None:
            self._equal = self._probes = [s for s in firsts[:2] if s.input.shape == firsts[0].input.shape]
        else:
            self._probes = [_cut(sample, length) for sample, length in zip(firsts, _LENGTHS, strict=True)]
            self._equal = [_cut(sample, min(probe.length for probe in self._probes)) for sample in firsts]
        self._expected: dict[str, Tensor] = {}
        self._allowances = rounding_allowances(subject, self._probes[:1])
        self.batching = self._find_batching()

    def _find_batching(self) -> Batching:
        """The freest way of batching that gives the rows of one sample a pass."""
        ways: dict[Batching, list[Sample]] = {"padded": self._probes} if self._subject.can_pad else {}
        ways |= {"equal": self._equal, "single": self._probes[:1]}
        for batching, self._probes in ways.items():
            alone = [self._subject.float_rows([probe]) for probe in self._probes]
            self._expected = {name: torch.cat([rows[name].values for rows in alone]) for name in alone[0]}
            problem = self._problem()
            if problem is None:
                return batching
            _log.warning("With %s sequences a batch, %s; trying a plainer way.", batching, problem)
        raise DistcapError(
            f"{self._subject.name} gives other rows each time it sees the same input ({problem}). "
            "Switch off its dropout or noise, or hook a module before that."
        )

    def _problem(self) -> str | None:
        try:
            found = self._subject.float_rows(self._probes)
        except Exception as error:
            return f"the pass fails ({one_line(error)})"
        dtype, outliers = self._subject.plan.dtype, _REROUTED_SHARE if self._subject.chooses else 0
        for name, expected in self._expected.items():
            # Rows that are not finite are reported with their document, when they are captured.
            sound = expected.isfinite().all(dim=1)
            if found[name].values.shape != expected.shape:
                return f"{name} has another shape"
            if sound.any():
                errors = row_errors((found[name].values - expected)[sound], expected[sound])
                if problem := excess(errors, dtype, self._allowances[name], outliers=outliers):
                    return f"{name} differs: {problem}"
        return None

    def keep_sound(self, tunings: dict[str, Tuning], undo: ExitStack) -> list[str]:
        """Apply those that change no row, and name them. Usually all do, and one pass shows it."""
        applied, problem = self._attempt(tunings, undo)
        if problem is None:
            return applied
        kept = []
        for name, tuning in tunings.items():
            applied, problem = self._attempt({name: tuning}, undo)
            kept += applied
            if problem is not None:
                _log.warning("Going on without %s: %s.", name, problem)
        return kept

    def _attempt(self, tunings: dict[str, Tuning], keep: ExitStack) -> tuple[list[str], str | None]:
        with ExitStack() as undo:
            try:
                applied = [name for name, tuning in tunings.items() if tuning(self._subject, undo)]
            except Exception as error:  # Some lean on private parts of torch.
                return [], one_line(error)
            if problem := self._problem() if applied else None:
                return [], problem
            keep.push(undo.pop_all())
        return applied, None

    @torch.inference_mode()
    def check_sums(self) -> None:
        """The trace showed the sum in the model's code. This shows it in numbers, as loaded."""
        subject = self._subject
        layers = {hook.layer for hook in subject.hooks.values() if hook.site in SUMMED_SITES}
        points = {
            f"{site}.{layer}": point
            for layer, block in enumerate(subject.structure.blocks if subject.structure else [])
            for site, point in block.sites.items()
            if layer in layers and isinstance(point, Point) and site.endswith(("_pre", "_out", "_post"))
        }
        if not points:
            return
        seen: dict[str, Tensor] = {}

        def keep(name: str, tensor: Tensor) -> None:
            seen[name] = tensor.to("cpu", torch.float32, copy=True).flatten(end_dim=-2)

        run_to_hooks(
            subject.model, subject.select(self._probes[:1]).input.to(subject.device), None, points, keep
        )
        for layer in layers:
            names = [f"{site}.{layer}" for site in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
            if all(name in seen for name in names):
                *terms, total = (seen[name] for name in names)
                stacked = torch.stack(terms)
                rounding = 1e-4 if subject.plan.dtype == "float32" else 2e-2
                if (row_errors(stacked.sum(0) - total, stacked.abs().sum(0)) > rounding).any():
                    raise DistcapError(
                        f"capture.hooks: {subject.name} has no {', '.join(SUMMED_SITES)} in block {layer}: "
                        f"{NO_SUM}. `distcap sites {subject.name}` lists the modules to hook instead."
                    )


def _cut(sample: Sample, length: int) -> Sample:
    """A sample's start, with sparse positions if the job's are."""
    tokens = sample.input[:length]
    positions = None if sample.positions is None else np.arange(len(tokens), dtype=np.int32)[::-3][::-1]
    return replace(sample, input=tokens, special=np.zeros(len(tokens), bool), positions=positions)
