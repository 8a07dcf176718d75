"""Turns HDF5 activation files into an ordinary output of one lane, with statistics."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.convert.importing_files import ActivationFile, find_files
from distcap.errors import DistcapError, FailureError
from distcap.job.quantities import format_size
from distcap.store import tar
from distcap.store.data_plan import LaneCounts
from distcap.store.folders.base import Folder
from distcap.store.hooks import HOOK_NAME_RULE, HookRecord, is_hook_name
from distcap.store.inventory import LaneEnd, take_inventory
from distcap.store.manifest import Manifest
from distcap.store.merge import merge
from distcap.store.names import JSON_MEMBER, PLAN_PATH, LaneId, ShardId
from distcap.store.plan import Estimate, Plan, ShardLimits, find_plan
from distcap.store.progress import OnProgress
from distcap.store.receipt import input_digest
from distcap.store.sample import DocSpan, Sample
from distcap.store.shard_writer import ShardWriter
from distcap.store.statistics import Moments, combined

SHARD_BYTES = 256_000_000
"""A shard's samples stay in memory until it is committed."""

_SHARD_SAMPLES = 16_384
_LANE = LaneId("train", 0)
_log = logging.getLogger(__name__)


class _Run(NamedTuple):
    """Consecutive samples of one file that go into one shard."""

    shard: int
    samples: list[Sample]
    rows: NDArray[Any]


def import_files(
    patterns: Sequence[str],
    folder: Folder,
    hook: str,
    dataset: str | None,
    progress: OnProgress,
) -> Manifest:
    """A rerun reads the files again, checks the shards that exist against them, and writes the rest."""
    if not is_hook_name(hook):
        raise DistcapError(f"--hook {hook!r}: use {HOOK_NAME_RULE}.")
    files = find_files(patterns, dataset)
    plan = _plan(files, hook)
    _refuse_other_job(folder, plan)
    inventory = take_inventory(folder, _LANE)
    needed, free = plan.estimate.bytes - sum(e.size for e in inventory.tars.values()), folder.free_bytes()
    if free is not None and not inventory.complete and needed > free:
        raise DistcapError(
            f"the import needs about {format_size(needed)}, and {folder.name} has {format_size(free)} free."
        )
    count = 0
    for number, runs in itertools.groupby(_runs(files, plan, progress), lambda run: run.shard):
        count = number + 1
        if number not in inventory.tars:
            _write_shard(folder, plan, ShardId(_LANE, number), runs)
        elif inventory.receipt(number).input_digest != input_digest(s.input for r in runs for s in r.samples):
            where = folder.where(ShardId(_LANE, number).path)
            raise DistcapError(f"the files have changed since {where} was written. Choose a new output.")
    counts = LaneCounts(docs=plan.estimate.sequences, exhausted=True)
    folder.create(
        _LANE.end_path, LaneEnd(fingerprint=plan.fingerprint, shards=count, counts=counts).to_bytes()
    )
    manifest = merge(folder, plan)
    if manifest is None:
        raise FailureError(f"{folder.name} has lost a shard meanwhile. Run the command again.")
    return manifest


def _plan(files: Sequence[ActivationFile], hook: str) -> Plan:
    for file in files:
        if not file.samples:
            _log.warning("%s has no samples", file.path)
    samples = sum(file.samples for file in files)
    if not samples:
        raise DistcapError("the files hold no sample. Check them, and --dataset.")
    dtypes = {file.dtype for file in files}
    store = "sign" if dtypes == {"bool"} else "float16" if dtypes == {"float16"} else "float32"
    if wider := sorted(dtype for dtype in dtypes if not np.can_cast(dtype, np.float32)):
        _log.warning("%s values are rounded to float32", " and ".join(wider))
    first = files[0]
    record = HookRecord.named(
        hook, store=store, width=first.channels, module=first.dataset, side="output", rows=first.positions
    )
    job = {"import": {"hook": hook, "files": [file._asdict() for file in files]}}
    size = sum(file.samples * _sample_bytes(file, record) for file in files)
    shards = max(size // SHARD_BYTES, samples // _SHARD_SAMPLES) + 1
    return Plan(
        distcap=version("distcap"),
        fingerprint=xxhash.xxh3_128_hexdigest(json.dumps(job, sort_keys=True).encode()),
        job=job,
        hooks={hook: record},
        limits=ShardLimits(bytes=SHARD_BYTES, tokens=2**61, sequences=_SHARD_SAMPLES),
        estimate=Estimate(
            sequences=samples,
            tokens=0,
            shards=shards,
            bytes=size,
            record_bytes=40 * samples + 32 * shards * record.width,
            weight_bytes=0,
            exact=False,
        ),
    )


def _sample_bytes(file: ActivationFile, hook: HookRecord) -> int:
    rows = tar.stored_bytes(hook.members[0], tar.NPY_HEADER_BYTES + file.positions * hook.row_bytes)
    return rows + tar.stored_bytes(JSON_MEMBER, tar.BLOCK)


def _refuse_other_job(folder: Folder, plan: Plan) -> None:
    there = find_plan(folder)
    if there is not None and there.fingerprint != plan.fingerprint:
        what = "an import of other files, or under another name" if "import" in there.job else "another job"
        raise DistcapError(f"{folder.name} holds {what}. Choose a new output.")


def _runs(files: Sequence[ActivationFile], plan: Plan, progress: OnProgress) -> Iterator[_Run]:
    (hook,) = plan.hooks.values()
    ordinal = shard = shard_bytes = shard_samples = 0
    for file in files:
        size = _sample_bytes(file, hook)
        for row, stored in file.blocks():
            block = _checked(stored, hook, file, row)
            while len(block):
                room = min((plan.limits.bytes - shard_bytes) // size, plan.limits.sequences - shard_samples)
                if room <= 0 and shard_samples:
                    shard, shard_bytes, shard_samples = shard + 1, 0, 0
                    continue
                taken, block = np.split(block, [max(room, 1)])
                samples = [_sample(file, row + i, ordinal + i, rows) for i, rows in enumerate(taken)]
                yield _Run(shard, samples, taken.reshape(-1, hook.width))
                row, ordinal = row + len(taken), ordinal + len(taken)
                shard_bytes, shard_samples = shard_bytes + len(taken) * size, shard_samples + len(taken)
                progress(ordinal, plan.estimate.sequences)


def _checked(stored: NDArray[Any], hook: HookRecord, file: ActivationFile, first: int) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        block = stored.astype(np.bool_ if hook.store == "sign" else hook.layout[0].dtype, copy=False)
    finite = np.isfinite(block)
    if not finite.all():
        at = sample, position, channel = np.unravel_index(finite.argmin(), block.shape)
        raise DistcapError(
            f"{file.path}, sample {first + sample}, position {position}, channel {channel}: {stored[at]} is "
            f"not a finite {hook.store}. Mend the file and run the command again."
        )
    return block


def _sample(file: ActivationFile, row: int, ordinal: int, rows: NDArray[Any]) -> Sample:
    doc = DocSpan(file=file.path, byte=0, row=row, offset=0, start=0, end=len(rows), columns={})
    return Sample(ordinal, rows, {"docs": [doc]})


def _write_shard(folder: Folder, plan: Plan, shard: ShardId, runs: Iterable[_Run]) -> None:
    ((name, hook),) = plan.hooks.items()
    writer = ShardWriter(folder, plan, shard, None, plan.limits.bytes)
    try:
        statistics = combined([])
        for run in runs:
            writer.add(
                (s, {hook.members[0]: np.packbits(s.input, axis=-1) if hook.store == "sign" else s.input})
                for s in run.samples
            )
            statistics = combined([statistics, {(name, "content"): Moments.of(run.rows)}])
        # The folder is claimed only with a shard in hand, so that a corrected mistake reruns into it.
        if not folder.exists(PLAN_PATH):
            folder.create(PLAN_PATH, plan.to_bytes(indent=1))
        _refuse_other_job(folder, plan)
        writer.commit(statistics)
    finally:
        writer.discard()
