"""Makes a job's plan: a function of the job, its source and its model, without weights."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from itertools import islice
from statistics import fmean
from typing import Any, Literal, cast

import numpy as np

from distcap.data.plan.layout import for_a_first_look
from distcap.data.plan.planner import plan_data
from distcap.data.stream.decoding import decoded
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.media import Place
from distcap.errors import DistcapError
from distcap.format.job_rows import JobRows
from distcap.format.plan.data_plan import DataPlan, Volume
from distcap.format.plan.hooks import HookRecord
from distcap.format.plan.job_plan import Estimate, Plan, ShardLimits, TrialSequence, needed_format
from distcap.format.plan.model_plan import ModelPlan
from distcap.format.plan.selections import Selections
from distcap.format.records import Split
from distcap.format.shard import tar
from distcap.format.shard.sample import Sample
from distcap.format.shard.writer import sample_json
from distcap.job.fingerprint import fingerprint, stored_settings
from distcap.job.schema import Job, part_jobs
from distcap.runtime.plan.cuts import SampleSizes, shard_limits, within_memory
from distcap.runtime.plan.inputs import tokenizer_files

_ESTIMATE_SAMPLES = 64
_TRIAL_SAMPLES = 4
_TRIAL_TOKENS = 4096
_STATISTICS_BYTES_A_CHANNEL = 2 * (3 * 8 + 2 * 4)
_RECEIPT_BYTES = 1000
_INDEX_BYTES_A_MEMBER = 16


def make_plan(job: Job) -> tuple[Plan, list[Sample]]:
    """The plan, and the job's first samples."""
    model = _pin_model(job)
    data = plan_data(job, model)
    first = _first_samples(job, data)
    rows = JobRows.of(job)
    hooks: dict[str, HookRecord] = {}
    weight_bytes = 0
    if model is not None:
        from distcap.model.planning import plan_hooks

        hooks, weight_bytes = plan_hooks(job, model, first[0], data.media)
        if data.media and not all(map(kept := Selections(hooks, rows.default).with_rows, first)):
            first = _first_samples(job, data, kept)
    job_tokens = sum(volume.tokens for volume in data.volumes.values())
    limits = shard_limits(job.shards.size, job_tokens, has_model=model is not None, new_tokens=job.new_tokens)
    limits = within_memory(limits, data.media)
    positions, pool = rows.default.keys
    plan = Plan(
        algorithm=_algorithm(job, data),
        distcap=version("distcap"),
        fingerprint=fingerprint(job),
        job=stored_settings(job),
        positions=positions,
        pool=pool,
        mask=job.capture.mask,
        hooks=hooks,
        model=model,
        data=data,
        tokenizer_files=tokenizer_files(data),
        limits=limits,
        estimate=_estimate(data, hooks, rows, limits, first, weight_bytes),
        trial=[_stored(sample) for sample in _few(first) if sample.tokens is not None and model],
    )
    return plan.model_copy(update={"format": needed_format(plan)}), first


def _algorithm(job: Job, data: DataPlan) -> Literal[1, 2]:
    """The first wherever the first release would run the plan to the same end."""
    divides_a_budget = len(data.lanes) > 1 and any(lane.budgets for lane in data.lanes)
    takes_one_split = data.kind == "sequences" and job.data.split != "train"
    return (
        2
        if data.media or divides_a_budget or takes_one_split or data.parts or data.shuffle != "windows"
        else 1
    )


def _pin_model(job: Job) -> ModelPlan | None:
    if job.model is None:
        return None
    from distcap.model.planning import pin_model  # Imports torch, which a job that only tokenises can spare.

    return pin_model(job)


def _first_samples(job: Job, data: DataPlan, place: Place | None = None) -> list[Sample]:
    if data.parts:
        job, data = max(
            zip(part_jobs(job), data.part_plans, strict=True),
            key=lambda part: part[1].volumes["train"].tokens,
        )
    data = for_a_first_look(data)
    lanes = Lanes(job, data, place=place)
    for split in sorted(data.volumes):
        for lane in range(len(data.lanes)):
            with closing(lanes.open(split, lane)) as reader:
                samples = (one for sample in reader for one in decoded([sample]))
                if first := list(islice(samples, _TRIAL_SAMPLES if data.media else _ESTIMATE_SAMPLES)):
                    return first
    if place is not None:
        problem = "every clip is too short for the positions that a hook asks for"
        raise DistcapError(problem, key="capture.positions", remedy="Choose earlier ones.")
    if data.media and job.data.on_bad_row == "skip":
        raise DistcapError("no file of data.source decodes. Run without data.on_bad_row=skip to see why.")
    raise DistcapError("the job yields no sequence. Check data.source, data.where and tokens.min_length.")


def _estimate(
    data: DataPlan,
    hooks: Mapping[str, HookRecord],
    rows: JobRows,
    limits: ShardLimits,
    first: Sequence[Sample],
    weight_bytes: int,
) -> Estimate:
    selections = Selections(hooks, rows.default, rows.mask)
    sizes, main = SampleSizes(selections), rows.main
    token_bytes: float = 0 if first[0].tokens is None else 4 + (rows.mask is not None)
    row_bytes, is_known = 0, not any(hook.geometry and hook.geometry.frames for hook in hooks.values())
    groups = [(rows.default, 4)] if first[0].positions is not None else []
    for selection, names in selections.alike:
        listed = 4 * (selection.is_own and selection.stores_positions)
        if first[0].tokens is not None:
            groups.append((selection, sum(hooks[name].row_bytes + listed for name in names)))
    # Volumes count the rows of one selection. The first samples stand in for the others.
    for selection, size in groups:
        if selection == main:
            row_bytes += size
            continue
        is_known &= selection.is_one_row or selection.is_every_token
        if selection.grows_with_length:
            token_bytes += size * sum(map(selection.count, first)) / sum(s.length for s in first)

    # Headers, padding, and the hooks whose rows do not grow with the input.
    overhead = fmean(
        sizes.of(s) - token_bytes * s.length - row_bytes * main.count(s) - len(sample_json(s)) for s in first
    )

    def bytes_of(volume: Volume) -> float:
        return (
            overhead * volume.sequences
            + token_bytes * volume.tokens
            + row_bytes * volume.rows
            + volume.json_bytes
        )

    def shards_of(split: Split, volume: Volume) -> int:
        if not volume.sequences:
            return 0
        fit = min(limits.bytes / bytes_of(volume), limits.tokens / max(volume.tokens, 1)) * volume.sequences
        per_shard = max(1, min(int(fit), limits.sequences))
        lanes = min(max(1, sum(lane.budgets.get(split) != 0 for lane in data.lanes)), volume.sequences)
        return lanes * math.ceil(volume.sequences / lanes / per_shard)

    volumes = data.volumes.values()
    sequences, shards = (
        sum(volume.sequences for volume in volumes),
        sum(map(shards_of, data.volumes, volumes)),
    )
    channels = sum(hook.width for hook in hooks.values() if hook.site != "logits")
    members = 2 + len(selections.vectors) + sum(len(hook.members) for hook in hooks.values())
    return Estimate(
        sequences=sequences,
        tokens=sum(volume.tokens for volume in volumes),
        shards=shards,
        bytes=round(sum(map(bytes_of, volumes))) + shards * len(tar.END_OF_ARCHIVE),
        record_bytes=(shards + sum(lane.load > 0 for lane in data.lanes))
        * (_RECEIPT_BYTES + channels * _STATISTICS_BYTES_A_CHANNEL)
        + sequences * members * _INDEX_BYTES_A_MEMBER,
        weight_bytes=weight_bytes,
        exact=is_known and not rows.generates and all(volume.exact for volume in volumes),
    )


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
        marks=cast(Any, sample.json.get("marks")),
        response_start=len(sample.prompt) if "response" in sample.json else None,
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
        json: Any = {"docs": stored.docs, "marks": stored.marks or {}}
        if stored.response_start is not None:
            json["response"] = {"start": stored.response_start}
        samples.append(Sample(ordinal, tokens, json, special, positions))
    return samples
