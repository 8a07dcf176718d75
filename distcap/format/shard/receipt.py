"""The receipt of a shard: what is in it, where, and how its lane got there."""

import operator
from collections.abc import Iterable
from typing import Annotated, Any, Self

import xxhash
from numpy.typing import NDArray
from pydantic import Field, model_validator

from distcap.format.names import JSON_MEMBER, SHARD_NAME_PATTERN, SHARDS, LaneId, ShardId, parse_shard_name
from distcap.format.records import (
    Checksum,
    Natural,
    OutputRecord,
    Split,
    VersionedRecord,
    damaged,
    read_record,
    when_set,
)
from distcap.format.shard.sample import Sample
from distcap.storage.folder import Folder

ShardPath = Annotated[str, Field(pattern=f"^{SHARDS}/{SHARD_NAME_PATTERN}$")]


class ShardEntry(OutputRecord):
    """A shard's line in the manifest."""

    path: ShardPath
    split: Split
    sequences: Natural
    tokens: Natural
    bytes: Natural
    xxh3_128: Checksum
    rows: Natural | dict[str, Natural]
    """One number where all hooks have equally many."""
    special_rows: Natural
    sample_sum: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    """A sum of hashes of its samples' keys, inputs and positions. Its total does not depend on the cuts."""
    own_special_rows: dict[str, Natural] | None = when_set()
    """In place of `special_rows`, for each hook that has rows of its own."""

    @property
    def shard(self) -> ShardId:
        shard = parse_shard_name(self.path.removeprefix(f"{SHARDS}/"))
        assert shard is not None
        return shard

    def rows_of(self, hook: str) -> int:
        return self.rows if isinstance(self.rows, int) else self.rows.get(hook, 0)

    def special_rows_of(self, hook: str) -> int:
        return (self.own_special_rows or {}).get(hook, self.special_rows)


class MemberIndex(OutputRecord):
    """Where one member's data lies in the tar, sample by sample. An array's .npy header is left out."""

    offsets: list[Natural]
    sizes: list[Natural]


class Undecoded(OutputRecord):
    """What its lane counted into a shard, and the rank that wrote it had to skip."""

    samples: Natural
    docs: Natural
    source_bytes: Natural

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> Self | None:
        media = [sample.media for sample in samples if sample.media]
        docs, size = sum(each.begins_a_document for each in media), sum(each.source_bytes for each in media)
        return cls(samples=len(media), docs=docs, source_bytes=size) if media else None


class Receipt(VersionedRecord):
    fingerprint: str
    shard: ShardEntry
    cursor: dict[str, Any] | None
    """Where the lane stood before the shard's first sequence. None at the lane's start."""
    input_digest: Checksum
    ordinals: list[Natural]
    members: dict[str, MemberIndex]
    special_rows: list[Natural]
    """The rows of special tokens, counted through the shard."""
    first_rows: Natural
    """How many rows are of position 0, which no loss scores."""
    gzip_ratios: list[float]
    undecoded: Undecoded | None = when_set()
    own_special_rows: dict[str, list[Natural]] | None = when_set()
    own_first_rows: dict[str, Natural] | None = when_set()
    """In place of those two, for each hook that has rows of its own."""

    def special_rows_of(self, hook: str) -> list[int]:
        return (self.own_special_rows or {}).get(hook, self.special_rows)

    @model_validator(mode="after")
    def _index_fits_the_shard(self) -> Self:
        count = self.shard.sequences
        if len(self.ordinals) != count or len(self.special_rows) != self.shard.special_rows:
            raise ValueError("its lists do not match its counts")
        own = {hook: len(rows) for hook, rows in (self.own_special_rows or {}).items()}
        if own != (self.shard.own_special_rows or {}):
            raise ValueError("its hooks' lists do not match their counts")
        if JSON_MEMBER not in self.members:
            raise ValueError("it lists no json member")
        for name, index in self.members.items():
            if not len(index.offsets) == len(index.sizes) == count:
                raise ValueError(f"{name} does not have one entry for each sequence")
            if max(map(operator.add, index.offsets, index.sizes), default=0) > self.shard.bytes:
                raise ValueError(f"{name} lies outside the shard")
        return self


def input_digest(inputs: Iterable[NDArray[Any]]) -> str:
    """Of a shard's tokens or input arrays, so that a lane which now reads differently is noticed."""
    digest = xxhash.xxh3_128()
    for array in inputs:
        digest.update(array.size.to_bytes(8, "little"))
        digest.update(array.tobytes())
    return digest.hexdigest()


def sample_sum(lane: LaneId, samples: Iterable[Sample]) -> str:
    total = 0
    for sample in samples:
        positions = b"" if sample.positions is None else sample.positions.tobytes()
        content = sample.identity if sample.tokens is None else sample.tokens
        total += xxhash.xxh3_64_intdigest(
            b"/".join((lane.key(sample.ordinal).encode(), content.tobytes(), positions))
        )
    return f"{total % 2**64:016x}"


def read_receipt(folder: Folder, shard: ShardId, checksum: str) -> Receipt:
    path = shard.receipt_path(checksum)
    receipt = read_record(Receipt, folder, path)
    if (receipt.shard.path, receipt.shard.xxh3_128) != (shard.path, checksum):
        raise damaged(folder, path, "describes another shard")
    return receipt
