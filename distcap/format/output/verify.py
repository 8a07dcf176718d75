"""Checks every shard and record of an output, and sets the damaged ones aside for a rerun to replace."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from distcap.format.names import DAMAGED, MANIFEST_PATH, SHARDS, LaneId, ShardId, parse_shard_name
from distcap.format.output.inventory import (
    LaneInventory,
    list_checksums,
    list_lane_records,
    list_tars,
    read_lane_end,
)
from distcap.format.output.manifest import find_manifest
from distcap.format.output.merge import assemble, clear_leftovers, is_outgrown
from distcap.format.output.reader import OnProgress
from distcap.format.output.summary import SummarisedLane, read_summary, require_same_job
from distcap.format.plan.job_plan import Plan
from distcap.format.records import DamageError, read_required
from distcap.format.shard.check import check_tar
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.statistics import STATISTICS_PATH, read_statistics
from distcap.storage.background import map_ahead
from distcap.storage.folder import FileInfo, Folder

_SHARDS_AT_ONCE = 4


class Problem(NamedTuple):
    path: str
    problem: str


@dataclass
class Verification:
    complete: bool = False
    intact: list[ShardEntry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def verify_output(folder: Folder, plan: Plan, progress: OnProgress) -> Verification:
    """A shard that is not there is damage only if a summary or the manifest says that it was.

    `progress` is told how many shards are intact so far, and of how many.
    """
    report = Verification()
    # Records before shards: beside live ranks, every shard that they name is then sure to be listed.
    recorded = _verify_records(folder, plan, report)
    tars = list_tars(folder)
    count = sum(map(len, tars.values()))
    for lane in plan.lanes:
        for entry in _verify_lane(folder, plan, lane, tars.pop(lane, {}), recorded, report):
            report.intact.append(entry)
            progress(len(report.intact), count)
    report.problems += [Problem(path, "is missing") for path in recorded]
    strays = [ShardId(lane, number).path for lane, numbers in tars.items() for number in numbers]
    strays += [f"{SHARDS}/{name}" for name in folder.names(SHARDS) if not parse_shard_name(name)]
    report.problems += [Problem(path, "is not one of this job's shards") for path in strays]
    report.problems.sort()
    return report


def _verify_records(folder: Folder, plan: Plan, report: Verification) -> dict[str, ShardEntry]:
    """The shards that the summaries and the manifest name, by path."""
    manifest = None
    with _catching_damage(report, folder, MANIFEST_PATH):
        found = find_manifest(folder)
        manifest = None if found and is_outgrown(found, plan) else found
    records, lost = list_lane_records(folder), []

    def summaries() -> Iterator[SummarisedLane]:
        for lane in plan.lanes:
            if manifest or lane.summary_path in records:
                lost.append(lane)
                with _catching_damage(report, folder, lane.summary_path):
                    yield read_summary(folder, plan, lane)
                    lost.pop()

    expected, _ = assemble(plan, summaries())
    if manifest is not None:
        report.complete = True
        with _catching_damage(report, folder, STATISTICS_PATH):
            _check_archive(folder)
        # Without the figures that another version may round differently.
        if not lost and manifest.model_copy(update={"measures": expected.measures}) != expected:
            report.problems.append(Problem(MANIFEST_PATH, "is not what the plan and the receipts add up to"))
    return {entry.path: entry for entry in (manifest.shards if manifest else []) + expected.shards}


def _verify_lane(
    folder: Folder,
    plan: Plan,
    lane: LaneId,
    tars: Mapping[int, FileInfo],
    recorded: dict[str, ShardEntry],
    report: Verification,
) -> Iterator[ShardEntry]:
    """Yields the intact shards, and notes the others in the report."""
    end = None
    with _catching_damage(report, folder, lane.end_path):
        if found := read_lane_end(folder, lane):
            require_same_job(folder, plan, lane.end_path, found.fingerprint)
            if max(tars, default=-1) >= found.shards:
                # Which of the two is wrong is not known. Repair removes both, and the rerun settles it.
                report.problems.append(Problem(lane.end_path, "ends the lane before its last shard"))
            end = found
    inventory = LaneInventory(folder, lane, tars, list_checksums(folder, lane), end)
    numbers = sorted(tars)
    for number, result in zip(
        numbers, map_ahead(partial(_verify_shard, plan, inventory), numbers, _SHARDS_AT_ONCE), strict=True
    ):
        path = ShardId(lane, number).path
        listed = recorded.pop(path, None)
        if isinstance(result, str):
            report.problems.append(Problem(path, result))
        elif listed and listed != result:
            report.problems.append(Problem(lane.summary_path, f"is wrong about {path}"))
        else:
            yield result


def _verify_shard(plan: Plan, inventory: LaneInventory, number: int) -> ShardEntry | str:
    """The shard's entry, or what is wrong with it."""
    folder, shard = inventory.folder, ShardId(inventory.lane, number)
    if inventory.end and number >= inventory.end.shards:
        return "lies past the end of its lane"
    try:
        receipt = inventory.receipt(number)
        require_same_job(folder, plan, shard.path, receipt.fingerprint)
        if plan.hooks:
            read_statistics(folder, shard.statistics_path(receipt.shard.xxh3_128))
    except DamageError as error:
        return _short_problem(error, folder, shard.path)
    return check_tar(folder, plan, receipt) or receipt.shard


def _check_archive(folder: Folder) -> None:
    try:
        bad = zipfile.ZipFile(io.BytesIO(read_required(folder, STATISTICS_PATH))).testzip()
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError) as error:
        raise DamageError(f"is damaged ({error})") from None
    if bad:
        raise DamageError(f"is damaged ({bad})")


@contextmanager
def _catching_damage(report: Verification, folder: Folder, path: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        report.problems.append(Problem(path, _short_problem(error, folder, path)))


def _short_problem(error: DamageError, folder: Folder, path: str) -> str:
    """Without the path and the advice, which the list gives once."""
    if error.key in ("", folder.where(path)):
        return error.problem
    return f"{error.key.removeprefix(f'{folder.name}/')} {error.problem}"


def repair_output(folder: Folder, plan: Plan, problems: Sequence[Problem]) -> int:
    """Not safe beside live ranks. Returns how many stale temporary files and uploads were cleared.

    Delete the manifest and summaries before moving shards, so that an interrupted repair can be repeated.
    """
    paths = sorted({problem.path for problem in problems})
    shards = [shard for path in paths if (shard := parse_shard_name(path.removeprefix(f"{SHARDS}/")))]
    if paths:
        folder.remove(MANIFEST_PATH)
        folder.remove(STATISTICS_PATH)
    touched = {shard.lane for shard in shards}
    for lane in plan.lanes:
        if lane in touched or {MANIFEST_PATH, lane.summary_path, lane.end_path}.intersection(paths):
            folder.remove(lane.summary_path)
            folder.remove(lane.statistics_path)
    aside = f"{DAMAGED}/{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}"
    for path in paths:
        if folder.exists(path):
            folder.move(path, f"{aside}/{path}")
    for shard in shards:
        # A damaged receipt would otherwise keep its name, and block the one that the rerun writes.
        for name in folder.entries(shard.lane.receipts, f"{shard.number:06d}."):
            folder.move(f"{shard.lane.receipts}/{name}", f"{aside}/{shard.lane.receipts}/{name}")
    return clear_leftovers(folder)
