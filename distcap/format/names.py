"""The names of everything in an output."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from distcap.format.records import Split

PLAN_PATH = "job.json"
ADAPT_PLAN_PATH = "adapt.json"
MANIFEST_PATH = "manifest.json"
DATASETS_PATH = ".huggingface.yaml"
SHARDS = "shards"
RECEIPTS = "receipts"
LANE_RECORDS = "receipts/lanes"
LOGS = "logs"
DAMAGED = "damaged"

TOKENS_MEMBER = "tokens.npy"
POSITIONS_MEMBER = "positions.npy"
MASK_MEMBER = "mask.npy"
JSON_MEMBER = "json"

SHARD_NAME_PATTERN = r"(train|validation)-(\d{5,9})-(\d{6,12})\.tar"
_SHARD_NAME = re.compile(SHARD_NAME_PATTERN)
_RECEIPT_NAME = re.compile(r"(\d{6,12})\.([0-9a-f]{32})\.json")


@dataclass(frozen=True, order=True)
class LaneId:
    """One split of one lane: a stream of sequences with its own shards and ordinals."""

    split: Split
    number: int
    round: int = field(default=0, compare=False)
    """The one that last raised its budget. It names the records of the end that it gave the lane."""

    def __str__(self) -> str:
        return f"{self.split}-{self.number:05d}"

    def key(self, ordinal: int) -> str:
        return f"{self}-{ordinal:09d}"

    @property
    def receipts(self) -> str:
        return f"{RECEIPTS}/{self}"

    @property
    def end_path(self) -> str:
        return self._record("end.json")

    @property
    def summary_path(self) -> str:
        return self._record("summary.json")

    @property
    def statistics_path(self) -> str:
        return self._record("safetensors")

    def _record(self, ending: str) -> str:
        return f"{LANE_RECORDS}/{self}{f'.{self.round}' if self.round else ''}.{ending}"


class ShardId(NamedTuple):
    lane: LaneId
    number: int

    def __str__(self) -> str:
        return f"{self.lane}-{self.number:06d}"

    @property
    def path(self) -> str:
        return f"{SHARDS}/{self}.tar"

    def receipt_path(self, checksum: str) -> str:
        return f"{self.lane.receipts}/{self.number:06d}.{checksum}.json"

    def statistics_path(self, checksum: str) -> str:
        return f"{self.lane.receipts}/{self.number:06d}.{checksum}.safetensors"


def round_path(number: int) -> str:
    """The plan itself is round 0."""
    return f"{LANE_RECORDS}/round-{number:06d}.json"


def parse_shard_name(name: str) -> ShardId | None:
    match = _SHARD_NAME.fullmatch(name)
    return ShardId(LaneId(cast(Split, match[1]), int(match[2])), int(match[3])) if match else None


def parse_receipt_name(name: str) -> tuple[int, str] | None:
    """The shard's number and checksum."""
    match = _RECEIPT_NAME.fullmatch(name)
    return (int(match[1]), match[2]) if match else None
