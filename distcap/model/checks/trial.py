"""A few short passes at start-up, which hold batching and each optimisation to the plain model's rows."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from distcap.errors import DistcapError
from distcap.format.shard.sample import Sample
from distcap.job.secrets import message_of
from distcap.model.capture.batching import Limits
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.checks.convolutions import checked_convolutions
from distcap.model.checks.rounding import rounding_allowances
from distcap.model.kernels.catalogue import Optimisation
from distcap.model.sites.finders.residual import NO_SUM, SUMMED_SITES
from distcap.model.tolerance import excess, row_errors

_log = logging.getLogger(__name__)

_IN_ROWS = Limits(0, 0, padding=0)
"""Sequences of one length lie in rows of their own, and so take other code than mixed ones."""
_REROUTED_FRACTION = 0.1
"""Less than the shortest sequence's fraction of the rows, so that harm from padding still shows."""

Batching = Literal["padded", "equal", "single"]


class NotLayerwiseError(DistcapError):
    """The model cannot run a layer at a time, but may run whole."""


class _Check(NamedTuple):
    probes: list[Sample]
    limits: Limits | None
    expected: dict[str, Tensor]
    """From the plain model, one probe a pass."""


class Trial:
    def __init__(self, hooked: HookedModel, samples: Sequence[Sample]) -> None:
        self._hooked = hooked
        self._mixed, equal = hooked.adapter.probes(samples)
        self._checks: list[_Check] = []
        with checked_convolutions(hooked):
            self._allowances = rounding_allowances(hooked, self._mixed[:1])
            if hooked.streamed:
                self._require_passes_apart()
            self.batching = self._find_batching(equal)

    def _require_passes_apart(self) -> None:
        """Blocks may hand each other any argument. What they leave on the model, the next pass overwrites."""
        [first] = self._checks_of([(self._mixed[:1], None)])
        checks = [first, _Check(self._mixed[1:2], None, {})]
        problem, _ = self._hooked.together([partial(self._problem_in, check) for check in checks])
        if problem and not self._problem_in(first):
            raise NotLayerwiseError(
                f"the blocks of {self._hooked.name} pass more than their arguments to each other: they keep "
                "it on the model, where batches that take turns would mix it up",
                key="run.layerwise",
                remedy="Set run.layerwise=false and run.device_map=auto.",
            )

    def _find_batching(self, equal: list[Sample]) -> Batching:
        """The freest way of batching that gives the rows of one sample a pass."""
        mixed = [(self._mixed, None)] if self._hooked.adapter.can_pad else []
        *padded, in_rows = self._checks_of([*mixed, (equal, _IN_ROWS)])
        ways: dict[Batching, list[_Check]] = {"padded": [*padded, in_rows]} if padded else {}
        ways["equal"] = [in_rows]
        for batching, self._checks in ways.items():
            if (problem := self._problem()) is None:
                return batching
            _log.warning("With %s sequences a batch, %s; trying a plainer way.", batching, problem)
        self._checks = self._checks_of([(self._mixed[:1], None)])
        if (problem := self._problem()) is None:
            return "single"
        raise DistcapError(
            f"{self._hooked.name} gives other rows each time it sees the same input ({problem})",
            remedy="Switch off its dropout or noise, or hook a module before that.",
        )

    def _checks_of(self, cases: list[tuple[list[Sample], Limits | None]]) -> list[_Check]:
        passes = [partial(self._hooked.float_rows, [probe]) for probes, _ in cases for probe in probes]
        found, checks = iter(self._hooked.together(passes)), []
        for probes, limits in cases:
            alone = [next(found) for _ in probes]
            expected = {name: torch.cat([rows[name].values for rows in alone]) for name in alone[0]}
            checks.append(_Check(probes, limits, expected))
        return checks

    def _problem(self) -> str | None:
        problems = self._hooked.together([partial(self._problem_in, check) for check in self._checks])
        return next(filter(None, problems), None)

    def _problem_in(self, check: _Check) -> str | None:
        try:
            found = self._hooked.float_rows(check.probes, check.limits)
        except Exception as error:
            return _does_not_run(error)
        dtype, outliers = self._hooked.plan.dtype, _REROUTED_FRACTION if self._hooked.chooses else 0
        for name, expected in check.expected.items():
            if found[name].values.shape != expected.shape:
                return f"{name} has another shape"
            # Rows that are not finite are reported with their document, when they are captured.
            finite = expected.isfinite().all(dim=1)
            if not finite.any():
                continue
            if not found[name].values[finite].isfinite().all():
                return f"{name} gets values that are not finite"
            errors = row_errors((found[name].values - expected)[finite], expected[finite])
            if problem := excess(errors, dtype, self._allowances[name], outliers=outliers):
                return f"{name} differs from the plain model's by more than rounding ({problem})"
        return None

    def keep_correct(self, optimisations: dict[str, Optimisation], undo: ExitStack) -> list[str]:
        """Apply those that change no row, and name them. Usually all do, and one pass shows it."""
        applied, problem = self._attempt(optimisations, undo)
        if problem is None:
            return applied
        kept = []
        for name, optimisation in optimisations.items():
            applied, problem = self._attempt({name: optimisation}, undo)
            kept += applied
            if problem is not None:
                _log.warning("Going on without %s: %s.", name, problem)
        return kept

    def _attempt(
        self, optimisations: dict[str, Optimisation], keep: ExitStack
    ) -> tuple[list[str], str | None]:
        with ExitStack() as undo:
            try:
                applied = [
                    name for name, optimisation in optimisations.items() if optimisation(self._hooked, undo)
                ]
            except Exception as error:  # Some lean on private parts of torch.
                return [], _does_not_run(error)
            if problem := self._problem() if applied else None:
                return [], problem
            keep.push(undo.pop_all())
        return applied, None

    @torch.inference_mode()
    def check_sums(self) -> None:
        """The trace showed the sum in the model's code. This shows it in numbers, as loaded."""
        hooked = self._hooked
        layers = {hook.layer for hook in hooked.hooks.values() if hook.site in SUMMED_SITES}
        blocks = dict(enumerate(hooked.structure.blocks if hooked.structure else []))
        sums = {layer: parts for layer in layers if layer is not None and (parts := blocks[layer].summed)}
        points = {f"{site}.{layer}": point for layer, parts in sums.items() for site, point in parts.items()}
        if not points:
            return
        seen: dict[str, Tensor] = {}

        def keep(name: str, tensor: Tensor) -> None:
            seen[name] = tensor.to("cpu", torch.float32, copy=True).flatten(end_dim=-2)

        hooked.forward(hooked.adapter.batch(self._mixed[:1]), points, keep)
        for layer, parts in sums.items():
            *terms, total = (seen[f"{site}.{layer}"] for site in parts)
            stacked = torch.stack([term.reshape(total.shape) for term in terms])
            rounding = 1e-4 if hooked.plan.dtype == "float32" else 2e-2
            if (row_errors(stacked.sum(0) - total, stacked.abs().sum(0)) > rounding).any():
                raise DistcapError(
                    f"capture.hooks: {hooked.name} has no {', '.join(SUMMED_SITES)} in block {layer}: "
                    f"{NO_SUM}. `distcap sites {hooked.name}` lists the modules to hook instead."
                )


def _does_not_run(error: Exception) -> str:
    if isinstance(error, DistcapError):
        return error.problem
    return f"the model does not run that way with these versions of its libraries ({message_of(error)})"
