"""Turns HDF5 activation files into an ordinary output of one lane, with statistics."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.convert import hdf5_files
from distcap.convert.batching import in_batches
from distcap.convert.hdf5_files import ActivationFile, find_files
from distcap.errors import DistcapError, FailureError
from distcap.format.names import JSON_MEMBER, LaneId, ShardId
from distcap.format.output.inventory import LaneEnd, take_inventory
from distcap.format.output.manifest import Manifest
from distcap.format.output.merge import merge
from distcap.format.output.reader import OnProgress
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.plan.hooks import HOOK_NAME_RULE, HookRecord, is_hook_name
from distcap.format.plan.job_plan import Estimate, Plan, ShardLimits, find_plan
from distcap.format.shard import tar
from distcap.format.shard.receipt import input_digest
from distcap.format.shard.sample import DocSpan, Sample
from distcap.format.shard.statistics import Moments, combined
from distcap.format.shard.writer import ShardWriter
from distcap.job.quantities import format_size
from distcap.runtime.plan.claim import claim
from distcap.runtime.plan.cuts import cut_shards
from distcap.storage.folder import Folder

SHARD_BYTES = 256_000_000
"""A shard's samples stay in memory until it is committed."""

_SHARD_SAMPLES = 16_384
_LANE = LaneId("train", 0)
_log = logging.getLogger(__name__)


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
    if there := find_plan(folder):
        _require_same_import(folder, there, plan)
    inventory = take_inventory(folder, _LANE)
    needed, free = plan.estimate.bytes - sum(e.size for e in inventory.tars.values()), folder.free_bytes()
    if free is not None and not inventory.complete and needed > free:
        raise DistcapError(
            f"the import needs about {format_size(needed)}, and {folder.name} has {format_size(free)} free."
        )
    record, count = plan.hooks[hook], 0
    # The cutter counts the end of the tar, which an import's limit leaves out.
    limits = plan.limits.model_copy(update={"bytes": plan.limits.bytes + len(tar.END_OF_ARCHIVE)})
    for cut in cut_shards(_samples(files, record), lambda s: _sample_bytes(len(s.input), record), limits):
        shard = ShardId(_LANE, count)
        if count not in inventory.tars:
            # The folder is claimed only with a shard in hand, so that a corrected mistake reruns into it.
            there = there or claim(folder, plan)
            _require_same_import(folder, there, plan)
            _write_shard(folder, plan, shard, cut.samples)
        elif inventory.receipt(count).input_digest != input_digest(s.input for s in cut.samples):
            where = folder.where(shard.path)
            raise DistcapError(f"the files have changed since {where} was written. Choose a new output.")
        count += 1
        progress(cut.samples[-1].ordinal + 1, plan.estimate.sequences)
        del cut  # Or two shards would be in memory while the next is read.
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
    size = sum(file.samples * _sample_bytes(file.positions, record) for file in files)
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


def _sample_bytes(rows: int, hook: HookRecord) -> int:
    array = tar.stored_bytes(hook.members[0], tar.NPY_HEADER_BYTES + rows * hook.row_bytes)
    return array + tar.stored_bytes(JSON_MEMBER, tar.BLOCK)


def _require_same_import(folder: Folder, there: Plan, plan: Plan) -> None:
    if there.fingerprint != plan.fingerprint:
        what = "an import of other files, or under another name" if "import" in there.job else "another job"
        raise DistcapError(f"{folder.name} holds {what}. Choose a new output.")


def _samples(files: Sequence[ActivationFile], hook: HookRecord) -> Iterator[Sample]:
    ordinals = itertools.count()
    for file in files:
        for first, block in file.blocks():
            for row, rows in enumerate(_checked(block, hook, file, first), first):
                doc = DocSpan(file=file.path, byte=0, row=row, offset=0, start=0, end=len(rows), columns={})
                yield Sample(next(ordinals), rows, {"docs": [doc]})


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


def _write_shard(folder: Folder, plan: Plan, shard: ShardId, samples: Sequence[Sample]) -> None:
    ((name, hook),) = plan.hooks.items()
    writer = ShardWriter(folder, plan, shard, None, plan.limits.bytes)
    try:
        statistics = combined([])
        for batch in in_batches(samples, lambda sample: sample.input.size, hdf5_files.BLOCK_VALUES):
            writer.add(
                (s, {hook.members[0]: np.packbits(s.input, axis=-1) if hook.store == "sign" else s.input})
                for s in batch
            )
            rows = np.concatenate([sample.input for sample in batch])
            statistics = combined([statistics, {(name, "content"): Moments.of(rows)}])
        writer.commit(statistics)
    finally:
        writer.discard()
