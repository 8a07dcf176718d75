"""Names the sequences of an output, and finds them again after the output has grown."""

from collections.abc import Iterator

import xxhash

from distcap.format.names import LaneId
from distcap.format.output.inventory import list_lane_records
from distcap.format.output.manifest import Manifest
from distcap.format.output.merge import assemble
from distcap.format.output.summary import LaneSummary, SummarisedLane
from distcap.format.plan.job_plan import read_plan
from distcap.format.records import read_record
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder


def sequences_digest(manifest: Manifest) -> str:
    """It leaves out the rows, so that a source that was repaired on other hardware still passes."""
    sums = [f"{entry.path} {entry.sample_sum}" for entry in manifest.shards]
    return xxhash.xxh3_128_hexdigest(" ".join([manifest.fingerprint, *sums]).encode())


def manifest_at(folder: Folder, latest: Manifest | None, revision: str | None) -> Manifest | None:
    """The one with that digest: the latest, which a growing output lacks, or one from before a raise."""
    if latest is not None and sequences_digest(latest) == revision:
        return latest
    found = next((each for each in _outgrown(folder) if sequences_digest(each) == revision), None)
    if found is None or latest is None:
        return found
    # A shard that was repaired since may have another checksum.
    today = {(entry.path, entry.sample_sum): entry for entry in latest.shards}
    shards = [today.get((entry.path, entry.sample_sum), entry) for entry in found.shards]
    return found.model_copy(update={"shards": shards})


def _outgrown(folder: Folder) -> Iterator[Manifest]:
    """Latest first, and without the figures that follow from statistics. Each round keeps its summaries."""
    plan, records = read_plan(folder), list_lane_records(folder)

    def read(lane: LaneId) -> SummarisedLane:
        return SummarisedLane(lane, read_record(LaneSummary, folder, lane.summary_path), {})

    for number in range(len(plan.rounds) - 1, 0, -1):
        before = plan.first.after(plan.rounds[1:number]) if number > 1 else plan.first
        if not plan.makes_up(number) and all(lane.summary_path in records for lane in before.lanes):
            yield assemble(before, map_ahead(read, before.lanes, folder.requests_at_once))[0]
