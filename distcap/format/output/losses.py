"""Finds shards that were finished and have gone since, and reopens their lanes for a rerun."""

from collections.abc import Iterable, Sequence

from distcap.format.names import MANIFEST_PATH, SHARDS, LaneId, ShardId
from distcap.format.output.inventory import FEW_LANES, list_lane_records
from distcap.format.output.summary import LaneSummary
from distcap.format.records import damaged, find_record
from distcap.format.shard.receipt import ShardEntry
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder


def lost_among(folder: Folder, entries: Sequence[ShardEntry]) -> list[ShardId]:
    """Scratch disks are purged, and copies are cut short. A shard of the wrong size is damage."""
    lanes = {entry.path.removeprefix(f"{SHARDS}/").rpartition("-")[0] for entry in entries}
    prefixes = lanes if len(lanes) <= FEW_LANES else [""]
    there = {f"{SHARDS}/{n}": info for p in prefixes for n, info in folder.entries(SHARDS, p).items()}
    lost = []
    for entry in entries:
        if (info := there.get(entry.path)) is None:
            if not folder.exists(entry.path):  # NFS may list a folder from its cache.
                lost.append(entry.shard)
        elif info.size != entry.bytes:
            problem = f"has {info.size:,} bytes, but its receipt says {entry.bytes:,}"
            raise damaged(folder, entry.path, problem)
    return lost


def lost_shards(folder: Folder, lanes: Iterable[LaneId]) -> list[ShardId]:
    """Those that the lanes' summaries list. Elsewhere, a lost shard is like one that was never written."""
    records = list_lane_records(folder)
    paths = [lane.summary_path for lane in lanes if lane.summary_path in records]
    summaries = map_ahead(lambda path: find_record(LaneSummary, folder, path), paths, folder.requests_at_once)
    return lost_among(folder, [entry for summary in summaries if summary for entry in summary.shards])


def reopen(folder: Folder, lanes: Sequence[LaneId], *, has_manifest: bool) -> None:
    """Delete the records that list these lanes' lost shards. Many ranks may at once, if each then merges.

    `has_manifest` says that the caller found one, and that it is outgrown or lists a lost shard.
    The statistics stay for the merge to replace, or a slow rank could remove those of a new summary.
    """
    short = {shard.lane for shard in lost_shards(folder, lanes)}
    if has_manifest or short:
        folder.remove(MANIFEST_PATH)
    for lane in lanes:
        if lane in short:  # Only the plan's own name their records by round.
            folder.remove(lane.summary_path)
