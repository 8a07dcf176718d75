"""Makes a job's plan: a function of the job, its source and its model, without weights."""

from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version
from itertools import islice
from typing import Any, cast

import numpy as np

from distcap.data.plan.planner import plan_data
from distcap.data.stream.lanes import Lanes
from distcap.errors import DistcapError
from distcap.format.plan.data_plan import DataPlan
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.job_plan import Plan, TrialSequence
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import DocSpan, Sample
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.schema import Job
from distcap.runtime.plan.cuts import shard_limits
from distcap.runtime.plan.estimate import estimate_job

_ESTIMATE_SAMPLES = 64
_TRIAL_SAMPLES = 4
_TRIAL_TOKENS = 4096


def make_plan(job: Job) -> tuple[Plan, list[Sample]]:
    """The plan, and the job's first samples."""
    model = _pin_model(job)
    data = plan_data(job, model)
    first = _first_samples(job, data)
    hooks: dict[str, HookRecord] = {}
    weight_bytes = 0
    if model is not None:
        from distcap.model.planning import plan_hooks

        hooks, weight_bytes = plan_hooks(job, model, first[0])
    job_tokens = sum(volume.tokens for volume in data.volumes.values())
    limits = shard_limits(job.shards.size, job_tokens, has_model=model is not None)
    plan = Plan(
        distcap=version("distcap"),
        fingerprint=fingerprint(job),
        job=stored_settings(job),
        positions=job.capture.positions,
        hooks=hooks,
        model=model,
        data=data,
        limits=limits,
        estimate=estimate_job(data, hooks, RowSelection(job.capture.positions), limits, first, weight_bytes),
        trial=[_stored(sample) for sample in _few(first) if sample.tokens is not None and model],
    )
    return plan, first


def _pin_model(job: Job) -> ModelPlan | None:
    if job.model is None:
        return None
    from distcap.model.planning import pin_model  # Imports torch, which a job that only tokenises can spare.

    return pin_model(job)


def _first_samples(job: Job, data: DataPlan) -> list[Sample]:
    lanes = Lanes(job, data)
    for split in sorted(data.volumes):
        for lane in range(len(data.lanes)):
            with closing(lanes.open(split, lane)) as reader:
                if first := list(islice(reader, _ESTIMATE_SAMPLES)):
                    return first
    raise DistcapError("the job yields no sequence. Check data.source, data.where and tokens.min_length.")


def _few(samples: Sequence[Sample]) -> Sequence[Sample]:
    totals = np.cumsum([sample.length for sample in samples[:_TRIAL_SAMPLES]])
    return samples[: max(1, int((totals <= _TRIAL_TOKENS).sum()))]


def _stored(sample: Sample) -> TrialSequence:
    def spelt(ids: Any) -> str:
        return " ".join(map(str, ids.tolist()))

    return TrialSequence(
        tokens=spelt(sample.input),
        positions=None if sample.positions is None else spelt(sample.positions),
        docs=[{**doc, "columns": {}} for doc in sample.json["docs"]],
    )


def trial_samples(plan: Plan, at_hand: Sequence[Sample]) -> Sequence[Sample]:
    """The plan's own where the input is tokens. Arrays can be too large to keep there."""
    if not plan.trial or plan.data is None or plan.data.tokens is None:
        return _few(at_hand)
    samples = []
    for ordinal, stored in enumerate(plan.trial):
        tokens = np.array(stored.tokens.split(), np.int32)
        positions = None if stored.positions is None else np.array(stored.positions.split(), np.int32)
        special = np.isin(tokens, plan.data.tokens.special_ids)
        samples.append(
            Sample(ordinal, tokens, {"docs": cast(list[DocSpan], stored.docs)}, special, positions)
        )
    return samples
