"""Finds out which shards are finished, from listings alone wherever that settles it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from distcap.format.names import LANE_RECORDS, SHARDS, LaneId, ShardId, parse_receipt_name, parse_shard_name
from distcap.format.plan.data_plan import LaneCounts
from distcap.format.records import Natural, VersionedRecord, damaged, find_record, when_set
from distcap.format.shard.receipt import Receipt, read_receipt
from distcap.storage.folder import FileInfo, Folder

FEW_LANES = 4
"""Up to this many lanes' shards are listed lane by lane. For more, one listing of all is cheaper."""
_MOST_MISSING = 100_000  # A damaged record or a stray name can put a lane's end anywhere.


class LaneEnd(VersionedRecord):
    """Written by any rank that reads a lane to its end."""

    fingerprint: str
    shards: Natural
    counts: LaneCounts
    cursor: dict[str, Any] | None = when_set()
    """Where a round that makes up for others goes on."""


@dataclass(frozen=True)
class LaneInventory:
    folder: Folder
    lane: LaneId
    tars: Mapping[int, FileInfo]
    checksums: Mapping[int, list[str]]
    """Of each shard's receipts. A rank that died or lost a race leaves one with no tar behind it."""
    end: LaneEnd | None

    @property
    def finished(self) -> list[int]:
        return sorted(number for number in self.tars if number in self.checksums)

    @property
    def without_receipt(self) -> list[int]:
        return sorted(number for number in self.tars if number not in self.checksums)

    @property
    def missing(self) -> list[int]:
        """Until the lane's end is recorded, only the gaps are known. Of very many, the first."""
        count = self.end.shards if self.end else max(self.tars, default=0)
        return list(islice((number for number in range(count) if number not in self.tars), _MOST_MISSING))

    @property
    def complete(self) -> bool:
        return self.end is not None and not self.missing and not self.without_receipt

    def receipt(self, number: int) -> Receipt:
        shard = ShardId(self.lane, number)
        candidates = self.checksums.get(number, [])
        if len(candidates) > 1:
            actual = tar_checksum(self.folder, shard.path)
            candidates = [checksum for checksum in candidates if checksum == actual]
        if not candidates:
            raise damaged(self.folder, shard.path, "has no receipt that matches it")
        receipt = read_receipt(self.folder, shard, candidates[0])
        if (size := self.tars[number].size) != receipt.shard.bytes:
            problem = f"has {size:,} bytes, but its receipt says {receipt.shard.bytes:,}"
            raise damaged(self.folder, shard.path, problem)
        return receipt


def list_tars(folder: Folder, lane: LaneId | None = None) -> dict[LaneId, dict[int, FileInfo]]:
    tars: dict[LaneId, dict[int, FileInfo]] = defaultdict(dict)
    for name, entry in folder.entries(SHARDS, f"{lane}-" if lane else "").items():
        if shard := parse_shard_name(name):
            tars[shard.lane][shard.number] = entry
    return tars


def list_tars_of(folder: Folder, lanes: Sequence[LaneId]) -> dict[LaneId, dict[int, FileInfo]]:
    every = list_tars(folder) if len(lanes) > FEW_LANES else None
    return {lane: (list_tars(folder, lane) if every is None else every)[lane] for lane in lanes}


def list_lane_records(folder: Folder) -> set[str]:
    return {f"{LANE_RECORDS}/{name}" for name in folder.names(LANE_RECORDS)}


def list_checksums(folder: Folder, lane: LaneId) -> dict[int, list[str]]:
    checksums = defaultdict(list)
    for name in folder.names(lane.receipts):
        if parsed := parse_receipt_name(name):
            checksums[parsed[0]].append(parsed[1])
    return dict(checksums)


def read_lane_end(folder: Folder, lane: LaneId) -> LaneEnd | None:
    return find_record(LaneEnd, folder, lane.end_path)


def take_inventory(folder: Folder, lane: LaneId, tars: Mapping[int, FileInfo] | None = None) -> LaneInventory:
    """Pass `tars` from one listing of all shards when looking at many lanes."""
    # Tars first: each was published after its receipt, so the later listing is sure to hold that.
    if tars is None:
        tars = list_tars(folder, lane)[lane]
    checksums = list_checksums(folder, lane) if tars else {}
    return LaneInventory(folder, lane, tars, checksums, read_lane_end(folder, lane))


def tar_checksum(folder: Folder, path: str) -> str:
    checksum = xxhash.xxh3_128()
    for chunk in folder.read_in_chunks(path):
        checksum.update(chunk)
    return checksum.hexdigest()
