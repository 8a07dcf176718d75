"""Recomputes a sample with no batching and no optimisation, to check what an output holds."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.shard.sample import Sample
from distcap.job.schema import Job
from distcap.model.capture.hooked_model import HookedModel
from distcap.model.capture.inputs.adapter import HookRows
from distcap.model.checks.rounding import rounding_allowances
from distcap.model.loading.devices import place
from distcap.model.loading.placement import LocalRank
from distcap.model.tolerance import excess, row_errors

_STORE_ROUNDING = {"float16": 1e-3, "bfloat16": 4e-3, "int8": 3e-2}
_SAMPLES_A_SWEEP = 8
_SPARE_IDS = 16
"""Rounding can swap near ties, so a stored id is sought among a few more of the largest."""


class PlainModel:
    def __init__(self, job: Job, model: ModelPlan, hooks: Mapping[str, HookRecord]) -> None:
        self._hooks, self._dtype = hooks, model.dtype
        wider = {name: _with_spare_ids(hook) for name, hook in hooks.items()}
        self._hooked = HookedModel(job, model, wider, place(job.run, LocalRank()))

    def close(self) -> None:
        self._hooked.close()

    def mismatches(self, cases: Iterable[tuple[Sample, Mapping[str, NDArray[Any]]]]) -> Iterator[str | None]:
        """`mismatch` of each. A layer at a time, several share a trip through the weights."""
        runs = (partial(self.mismatch, *case) for case in cases)
        while some := list(islice(runs, _SAMPLES_A_SWEEP if self._hooked.streamed else 1)):
            for run, problem in zip(some, self._hooked.together(some), strict=True):
                # Blocks that keep state on the model mix up passes, so a mismatch must show alone too.
                yield run() if problem and len(some) > 1 else problem

    def mismatch(self, sample: Sample, stored: Mapping[str, NDArray[Any]]) -> str | None:
        """None if the members equal the plain pass's rows, up to the rounding of the dtype and the store."""
        plain = self._hooked.float_rows([sample])
        rounding = rounding_allowances(self._hooked, [sample])
        for name, hook in self._hooks.items():
            for member in hook.layout:
                shape, array = (len(plain[name].values), member.columns), stored.get(member.name)
                if array is None or array.shape != shape or array.dtype != member.dtype:
                    return f"{member.name} is not {member.dtype} {list(shape)}"
            arrays = [stored[member] for member in hook.members]
            if hook.is_top_k and not 0 <= arrays[1].min() <= arrays[1].max() < hook.width:
                return f"{name} has an index beyond its {hook.width} channels"
            errors = row_errors(_gaps(hook, arrays, plain[name]), plain[name].values)
            allowance = rounding[name] + _STORE_ROUNDING.get(hook.store, 0)
            outliers = 1.0 if self._hooked.chooses or hook.sae else 0.0
            if problem := excess(errors, self._dtype, allowance, outliers=outliers):
                return f"{name} differs from a plain pass: {problem}"
        return None


def _with_spare_ids(hook: HookRecord) -> HookRecord:
    if hook.site != "logits" and not hook.sae:
        return hook
    return hook.model_copy(update={"store": f"topk:{min(hook.layout[0].columns + _SPARE_IDS, hook.width)}"})


def _gaps(hook: HookRecord, arrays: list[NDArray[Any]], plain: HookRows) -> Tensor:
    if not hook.is_top_k:
        rows = torch.tensor(decode(hook, arrays))
        # A wrong sign weighs as much as the value that has it.
        return plain.values * (rows != (plain.values > 0)) if hook.store == "sign" else rows - plain.values
    values, indices = torch.tensor(arrays[0]), torch.tensor(arrays[1]).long()
    k = values.shape[1]
    if plain.ids is None:
        ranked, there = values.abs() - plain.values.abs().topk(k).values, plain.values.gather(1, indices)
    else:
        ranked = values - plain.values[:, :k]
        ids, order = plain.ids.sort(1)
        places = torch.searchsorted(ids, indices).clamp_max(ids.shape[1] - 1)
        # An id that is not there gets 0, far from any logit.
        there = plain.values.gather(1, order.gather(1, places)) * (ids.gather(1, places) == indices)
        if hook.sae:  # Rounding can switch on a latent that is about as weak as the weakest.
            weakest = plain.values.where(plain.values > 0, plain.values[:, :1]).amin(1, keepdim=True)
            there = there.where(there > 0, weakest.minimum(values))
    return torch.maximum(ranked.abs(), (values - there).abs())
