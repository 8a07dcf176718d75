"""One batch's rows, on their way from the forward thread to the writer."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.plan.selections import Selections
from distcap.format.shard.statistics import Statistics, combined
from distcap.model.capture.inputs.adapter import InputBatch
from distcap.model.capture.moments import finished, latent_moments
from distcap.model.capture.stacks import Sent
from distcap.model.capture.transfer import Transfer


class Captured(NamedTuple):
    members: list[dict[str, NDArray[Any]]]
    """For each of the batch's samples, by member name: C-contiguous `[rows, columns]`."""
    statistics: Statistics


class CapturedBatch:
    def __init__(
        self,
        indices: list[int],
        batch: InputBatch,
        selections: Selections,
        sent: Mapping[str, Sent],
        transfer: Transfer,
        compute_dtype: str,
    ) -> None:
        self.indices = indices
        """Into the shard's samples."""
        self.nbytes = transfer.nbytes
        """The host memory that it holds."""
        self.padding = batch.padding
        """Computed positions that were padding."""
        self.samples, self._hooks, self._sent = batch.samples, selections.hooks, sent
        self._selections = selections
        views = {name: batch.for_hook(name) for name in sent}
        self._groups = {
            name: {group: slice(None) if rows is None else rows.host for group, rows in view.groups.items()}
            for name, view in views.items()
            if sent[name].active is not None
        }
        self._counts = {name: view.counts(len(sent[name].members[0])) for name, view in views.items()}
        self._compute_dtype, self._waits = compute_dtype, transfer.waits()

    def wait(self) -> Captured:
        """On the writer's thread, in NumPy alone: torch would fight the forward pass for the cores."""
        for wait in self._waits:
            wait()
        members: list[dict[str, NDArray[Any]]] = [{} for _ in self.indices]
        statistics: Statistics = {}
        for name, sent in self._sent.items():
            hook, counts = self._hooks[name], self._counts[name]
            self._check_finite(name, sent)
            statistics |= combined(
                {(name, group): finished(count, sums, hook.width)} for group, count, sums in sent.sums
            )
            if sent.active is not None:
                for group, rows in self._groups[name].items():
                    values, indices = (member[rows] for member in sent.members)
                    statistics[name, group] = latent_moments(values, indices, sent.active[rows], hook.width)
            for of_sample, count, end in zip(members, counts, accumulate(counts), strict=True):
                for member, array in zip(hook.members, sent.members, strict=True):
                    of_sample[member] = array[end - count : end]
        return Captured(members, statistics)

    def _check_finite(self, name: str, sent: Sent) -> None:
        hook, counts, rows = self._hooks[name], self._counts[name], sent.extremes
        if rows is None:
            # The sums hold each channel's least and greatest value, so the rows need no look of their own.
            if all(np.isfinite(sums).all() for *_, sums in sent.sums):
                return
            with np.errstate(invalid="ignore"):
                rows = decode(hook, sent.members)
        bad = np.flatnonzero(~np.isfinite(rows).all(axis=1))
        if len(bad) == 0:
            return
        ends = np.cumsum(counts)
        number, *others = np.unique(np.searchsorted(ends, bad, side="right")).tolist()
        sample, row = self.samples[number], int(bad[0] - ends[number] + counts[number])
        is_pooled = self._selections.of(name).pool
        is_known = not is_pooled and self._selections.special(sample, name) is not None
        position = int(self._selections.indices(sample, name)[row]) if is_known else row
        place = "in its pooled row" if is_pooled else f"at position {position}"
        # Attention can carry a NaN to a sequence that lies beside the one which made it.
        spread = f" {len(others)} more of its batch are too; run.batch_tokens=1 shows which gave the value."
        raise DistcapError(
            f"{name} is not finite {place} of the sequence from {sample.origin(position)}. "
            f"{self._remedy(hook, overflow=not np.isnan(rows[bad[0]]).any())}{spread if others else ''}"
        )

    def _remedy(self, hook: HookRecord, *, overflow: bool) -> str:
        if self._compute_dtype == "float16":
            return "float16 ends at 65,504: set model.dtype=bfloat16 or float32, and a store to match."
        if hook.store == "float16" and overflow:
            return "float16 ends at 65,504: store this hook as bfloat16 or float32 (capture.store)."
        other_dtype = "" if self._compute_dtype == "float32" else ", or try model.dtype=float32"
        return f"The model itself gave that value: check its weights and that input{other_dtype}."
