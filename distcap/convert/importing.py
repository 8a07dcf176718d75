"""Turns HDF5 activation files into an ordinary output of one lane, with statistics."""

import contextlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.convert.batching import in_batches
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
from distcap.job.quantities import first_few, format_size
from distcap.runtime.plan.claim import claim
from distcap.runtime.plan.cuts import cut_shards
from distcap.storage.folder import Folder
from distcap.storage.globs import local_matches

SHARD_BYTES = 256_000_000
"""A shard's samples stay in memory until it is committed."""

BLOCK_VALUES = 2_000_000
_SHARD_SAMPLES = 16_384
_LANE = LaneId("train", 0)
_log = logging.getLogger(__name__)


class ActivationFile(NamedTuple):
    path: str
    dataset: str
    samples: int
    positions: int
    channels: int
    dtype: str

    def blocks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """`[samples, positions, channels]` as stored, each with the number of its first sample."""
        with _opened(self.path) as file:
            dataset = file[self.dataset]
            step = max(1, BLOCK_VALUES // (self.positions * self.channels))
            # Whole chunks where they are small, since each read of a compressed one unpacks all of it.
            chunk = dataset.chunks[0] if dataset.chunks else 1
            step = math.ceil(step / chunk) * chunk if chunk <= 8 * step else step
            for first in range(0, self.samples, step):
                yield first, dataset[first : first + step].reshape(-1, self.positions, self.channels)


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
    files = _find_files(patterns, dataset)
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


def _find_files(patterns: Sequence[str], dataset: str | None) -> list[ActivationFile]:
    """In the order of their names, with 2 before 10, whether the shell or we expanded the glob."""
    paths = {os.path.abspath(path) for pattern in patterns for path in _matches(pattern)}
    files = [_described(path, dataset) for path in sorted(paths, key=_numerically)]
    for file in files:
        if file.channels != files[0].channels:
            raise DistcapError(
                f"{file.path} has {file.channels:,} channels, and {files[0].path} has {files[0].channels:,}. "
                "Import one layer at a time; the channels must be the last axis."
            )
    return files


def _matches(pattern: str) -> list[str]:
    if "://" in pattern:
        raise DistcapError(f"{pattern}: import reads local files. Copy them to a disk first.")
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        found = [os.path.join(path, n) for n in os.listdir(path) if n.lower().endswith((".h5", ".hdf5"))]
    else:
        found = local_matches(path)
    if not found:
        raise DistcapError(f"{pattern} matches no HDF5 file. Check the path.")
    return found


def _numerically(path: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


@contextlib.contextmanager
def _opened(path: str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except OSError as error:
        raise DistcapError(f"{path} cannot be read as HDF5 ({error}). Mend it, or leave it out.") from None


def _described(path: str, asked: str | None) -> ActivationFile:
    with _opened(path) as file:
        found: list[str] = []
        file.visit(lambda name: found.append(name) if isinstance(file[name], h5py.Dataset) else None)
        name = asked if asked is not None else found[0] if len(found) == 1 else None
        dataset = file.get(name) if name else None
        if name is None or not isinstance(dataset, h5py.Dataset):
            problem = f"has no dataset {asked!r}" if asked is not None else f"has {len(found)} datasets"
            remedy = f"Name one with --dataset: {first_few(found, 10)}." if found else "Leave it out."
            raise DistcapError(f"{path} {problem}. {remedy}")
        shape, dtype = tuple(dataset.shape or ()), np.dtype(dataset.dtype)
    if len(shape) not in (2, 3) or 0 in shape[1:] or dtype.kind not in "fiub":
        raise DistcapError(
            f"{path}: {name} is {dtype.name} of shape {list(shape)}. Import takes numbers of shape "
            "[samples, positions, channels] or [samples, channels]."
        )
    return ActivationFile(path, name, shape[0], shape[1] if len(shape) == 3 else 1, shape[-1], dtype.name)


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
        for batch in in_batches(samples, lambda sample: sample.input.size, BLOCK_VALUES):
            writer.add(
                (s, {hook.members[0]: np.packbits(s.input, axis=-1) if hook.store == "sign" else s.input})
                for s in batch
            )
            rows = np.concatenate([sample.input for sample in batch])
            statistics = combined([statistics, {(name, "content"): Moments.of(rows)}])
        writer.commit(statistics)
    finally:
        writer.discard()
