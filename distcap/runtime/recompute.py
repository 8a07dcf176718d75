"""Runs stored samples through the plain model again, to see that their rows are right."""

import random
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.stream.decoding import decoded
from distcap.data.stream.lanes import Lanes
from distcap.data.stream.rereading import is_local
from distcap.errors import DistcapError
from distcap.format.output.merge import assemble
from distcap.format.output.reader import Output, StoredSample
from distcap.format.output.verify import Problem
from distcap.format.plan.job_plan import Plan
from distcap.format.shard.receipt import Receipt, ShardEntry
from distcap.format.shard.sample import Sample
from distcap.job.schema import LENT_PREFIX, Job, parse_job
from distcap.model.checks.plain import PlainModel
from distcap.runtime.plan.claim import require_job
from distcap.runtime.plan.inputs import relocated
from distcap.storage.folder import Folder


def job_to_recompute(folder: Folder, plan: Plan, job: Job | None) -> Job:
    """The job that was given, or else the output's own if that is safe to run."""
    if plan.model is None:
        raise DistcapError(f"--recompute: no model made {folder.name}, so there is nothing to run again.")
    if job is None:
        job = _stored_job(plan, folder.name)
    require_job(folder, plan, job)
    return job


def recompute_samples(
    folder: Folder, plan: Plan, job: Job, shards: Sequence[ShardEntry], count: int
) -> Iterator[Problem | None]:
    """For each of `count` random samples of these shards, what is wrong with it."""
    # The hooks are all that it needs, and the manifest may be damaged.
    output = Output(folder, assemble(plan, [])[0])
    plan = relocated(job, plan)
    assert plan.model is not None
    starts = [0, *accumulate(entry.sequences for entry in shards)]
    names: deque[tuple[str, str]] = deque()

    def case(place: int) -> tuple[Sample, Mapping[str, NDArray[Any]]]:
        number = bisect_right(starts, place) - 1
        entry = shards[number]
        receipt = output.receipt(entry)
        (stored,) = output.samples(entry, list(plan.hooks), [place - starts[number]], receipt)
        names.append((entry.path, entry.shard.lane.key(stored.ordinal)))
        return _input_of(stored, receipt, plan, job), stored.members

    places = sorted(random.sample(range(starts[-1]), min(count, starts[-1])))
    with closing(PlainModel(job, plan.model, plan.hooks)) as model:
        for mismatch in model.mismatches(map(case, places)):
            path, key = names.popleft()
            yield Problem(path, f"{key}: {mismatch}") if mismatch else None


def _stored_job(plan: Plan, output: str) -> Job:
    job = parse_job(plan.job | {"output": output, "run": None})
    model = job.model
    if model is None:
        raise DistcapError(f"--recompute: the job in {output} names no model. Give its job file instead.")
    if (model.loader or "").startswith(LENT_PREFIX):
        raise DistcapError(f"--recompute: the {model.loader} of distcap.capture cannot be loaded again.")
    names_code = model.loader or model.trust_remote_code or model.kwargs or "/" in (model.attention or "")
    names_servers = plan.data is not None and plan.data.media is not None and not is_local(plan.data)
    if names_code or names_servers or (model.splice and model.splice.loader) or job.data.kind == "arrays":
        raise DistcapError(
            f"--recompute: the job in {output} may name code or files to load, and an output is not trusted "
            "with that. Give its job file and overrides in place of the output."
        )
    return job


def _input_of(stored: StoredSample, receipt: Receipt, plan: Plan, job: Job) -> Sample:
    assert plan.data is not None
    if stored.tokens is not None and plan.data.tokens is not None:
        special = np.isin(stored.tokens, plan.data.tokens.special_ids)
        positions = None if stored.positions is None else stored.positions.copy()
        return Sample(stored.ordinal, stored.tokens.copy(), stored.json, special, positions)
    # Arrays, images and sound are not stored, so they are read from the source again.
    lane = receipt.shard.shard.lane
    with closing(Lanes(job, plan.data).open(lane.split, lane.number, receipt.cursor)) as reader:
        found = decoded(list(islice((s for s in reader if s.ordinal == stored.ordinal), 1)))
    if not found:
        raise DistcapError(
            f"--recompute: data.source no longer gives {lane.key(stored.ordinal)}. Restore it."
        )
    return found[0]
