"""Where a job stands, from listings and a few records. It reads no receipt."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from distcap.format.names import ShardId
from distcap.format.output.inventory import LaneInventory, list_lane_records, list_tars, take_inventory
from distcap.format.output.losses import lost_among, lost_shards
from distcap.format.output.merge import manifest_of
from distcap.format.output.rank_record import RankRecord, read_rank_records
from distcap.format.plan.job_plan import Plan
from distcap.job.schema import Job
from distcap.runtime.plan.inputs import changed_inputs
from distcap.runtime.plan.slices import Slices
from distcap.storage.background import map_ahead
from distcap.storage.folder import FileInfo, Folder

_RECENT_SHARDS = 2000
_MOST_TASKS = 10**6


@dataclass
class Status:
    complete: bool
    shards: int
    bytes: int
    tokens: int
    """Like the expected figures, an estimate until the job is complete."""
    expected_shards: int
    expected_bytes: int
    expected_tokens: int
    running_ranks: int = 0
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    missing: list[str] = field(default_factory=list)
    """Shards that are known to be missing. Unfinished lanes may have more."""
    unfinished_lanes: list[str] = field(default_factory=list)
    lost: int = 0
    """How many of the missing ones a manifest or a summary says are there."""
    damaged: list[str] = field(default_factory=list)
    changed_inputs: list[str] = field(default_factory=list)
    tasks: int = 1
    """Into how many tasks the latest launch divided the job."""
    unfinished_tasks: list[int] = field(default_factory=list)
    command: str | None = None
    """What finishes the job."""


def job_status(folder: Folder, plan: Plan, job: Job | None = None) -> Status:
    """`job` is the live one, if the user gave it."""
    status = shard_status(folder, plan)
    if changes := changed_inputs(folder, plan, job):
        status.complete, status.changed_inputs, status.command = False, changes, None
    return status


def shard_status(folder: Folder, plan: Plan) -> Status:
    manifest = manifest_of(folder, plan)
    lost = lost_among(folder, manifest.shards) if manifest else lost_shards(folder, plan.lanes)
    if manifest and not lost:
        totals = manifest.totals.values()
        figures = len(manifest.shards), sum(t.bytes for t in totals), sum(t.tokens for t in totals)
        return Status(True, *figures, *figures)
    tars, records = list_tars(folder), list_lane_records(folder)
    reopened = {shard.lane for shard in lost}
    unsummarised = [lane for lane in plan.lanes if lane.summary_path not in records or lane in reopened]
    lanes = map_ahead(
        lambda lane: take_inventory(folder, lane, tars[lane]), unsummarised, folder.requests_at_once
    )
    unfinished = [inventory for inventory in lanes if not inventory.complete]
    entries = [entry for lane in tars.values() for entry in lane.values()]
    estimate, size = plan.estimate, sum(entry.size for entry in entries)
    tokens_a_byte = estimate.tokens / max(estimate.bytes, 1)
    missing = [ShardId(inventory.lane, number) for inventory in unfinished for number in inventory.missing]
    expected_bytes = max(estimate.bytes, size) if unfinished else size
    status = Status(
        complete=False,
        shards=len(entries),
        bytes=size,
        tokens=round(size * tokens_a_byte),
        expected_shards=max(estimate.shards if unfinished else 0, len(entries) + len(missing)),
        expected_bytes=expected_bytes,
        expected_tokens=round(expected_bytes * tokens_a_byte),
        missing=[shard.path for shard in missing],
        lost=len(lost),
        unfinished_lanes=[str(inventory.lane) for inventory in unfinished if inventory.end is None],
        damaged=[ShardId(i.lane, number).path for i in unfinished for number in i.without_receipt],
    )
    launches = read_rank_records(folder)
    latest = {launch.share: launch for launch in launches if launch.shares == launches[-1].shares}.values()
    running = [launch for launch in latest if launch.running]
    status.running_ranks = len(running)
    if rate := _bytes_per_second(entries, running or list(latest)):
        status.tokens_per_second = rate * tokens_a_byte
        status.seconds_left = (expected_bytes - size) / rate
    if launches and launches[-1].tasks <= _MOST_TASKS:
        status.tasks = launches[-1].tasks
        status.unfinished_tasks = _unfinished_tasks(unfinished, Slices(plan.loads, status.tasks))
    status.command = _command(folder, status, bool(unfinished), launches)
    return status


def _bytes_per_second(entries: Sequence[FileInfo], launches: Sequence[RankRecord]) -> float | None:
    """Over the latest shards since these launches began, so that the time in a queue does not count."""
    if not launches:
        return None
    began = min(launch.started + launch.seconds.get("start_up", 0) for launch in launches)
    recent = sorted((entry for entry in entries if entry.modified >= began), key=lambda entry: entry.modified)
    if len(recent) > _RECENT_SHARDS:
        began, recent = recent[-_RECENT_SHARDS - 1].modified, recent[-_RECENT_SHARDS:]
    if not recent or recent[-1].modified <= began:
        return None
    return sum(entry.size for entry in recent) / (recent[-1].modified - began)


def _unfinished_tasks(unfinished: Sequence[LaneInventory], slices: Slices) -> list[int]:
    # A task's shards do not depend on its ranks, so it can be treated as one share.
    found = {slices.share_of(ShardId(i.lane, number)) for i in unfinished for number in i.missing}
    return sorted(found.union(*(slices.shares_of(i.lane.number) for i in unfinished if i.end is None)))


def _command(folder: Folder, status: Status, has_work: bool, launches: Sequence[RankRecord]) -> str:
    if not has_work:
        return shlex.join(["distcap", "merge", folder.name])
    arguments = next((launch.arguments for launch in reversed(launches) if launch.arguments), ["JOB.yaml"])
    repair = [shlex.join(["distcap", "verify", "--repair", folder.name])] if status.damaged else []
    return " && ".join([*repair, shlex.join(["distcap", "generate", *arguments])])
