"""Writes one shard and commits it: first the tar's bytes, then its receipt, and last the tar's name."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.format.names import JSON_MEMBER, TOKENS_MEMBER, ShardId
from distcap.format.plan.job_plan import Plan
from distcap.format.plan.selections import Selections
from distcap.format.shard import tar
from distcap.format.shard.receipt import MemberIndex, Receipt, ShardEntry, Undecoded, input_digest, sample_sum
from distcap.format.shard.sample import Cursor, Sample
from distcap.format.shard.statistics import Statistics, pack_statistics
from distcap.storage.folder import Buffer, Folder

Members = Mapping[str, NDArray[Any]]

_SMALL = 4096  # Smaller buffers are joined, since each costs a call to hash and a slot in the write.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def sample_json(sample: Sample) -> bytes:
    return _encode(sample.json).encode()


class ShardWriter:
    """`add` each sample in order, then `commit`. Whatever happens, end with `discard`."""

    def __init__(
        self,
        folder: Folder,
        plan: Plan,
        shard: ShardId,
        cursor: Cursor | None,
        expected_bytes: int,
        skipped: Sequence[Sample] = (),
    ) -> None:
        self._undecoded = Undecoded.of(skipped)
        self._folder, self._plan, self._shard, self._cursor = folder, plan, shard, cursor
        self._staged = folder.stage(shard.path, expected_bytes)
        self._checksum = xxhash.xxh3_128()
        self._samples: list[Sample] = []
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self._sizes: dict[str, list[int]] = defaultdict(list)
        self._layout = {member.name: member for hook in plan.hooks.values() for member in hook.layout}
        self._selections = plan.selections
        self.bytes = 0

    def add(self, samples: Iterable[tuple[Sample, Members]]) -> None:
        """Append samples, each with its hooks' members."""
        buffers: list[Buffer] = []
        small = bytearray()
        for sample, captured in samples:
            self._samples.append(sample)
            key = self._shard.lane.key(sample.ordinal)
            for name, header, data in self._members(sample, captured):
                size = len(header) + len(data)
                header = tar.member_header(f"{key}.{name}", size) + header
                self._offsets[name].append(self.bytes + len(header))
                self._sizes[name].append(len(data))
                self.bytes += len(header) + len(data) + -size % tar.BLOCK
                small += header
                if len(data) < _SMALL:
                    small += data
                else:
                    buffers += (small, data)
                    small = bytearray()
                small += tar.padding(size)
        self._write([*buffers, small])

    def _members(self, sample: Sample, captured: Members) -> Iterable[tuple[str, bytes, Buffer]]:
        yield JSON_MEMBER, b"", sample_json(sample)
        for name, vector in self._selections.members(sample).items():
            yield name, *_npy(vector)
        for name, member in self._layout.items():
            array = captured[name]
            assert array.dtype == member.dtype and array.shape[1:] == (member.columns,), (name, array.shape)
            yield name, *_npy(array)

    def _write(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self._checksum.update(buffer)
        self._staged.write(buffers)

    def commit(self, statistics: Statistics) -> Receipt:
        """A shard that another rank published first counts as done: it holds the same sequences."""
        self._write([tar.END_OF_ARCHIVE])
        self.bytes += len(tar.END_OF_ARCHIVE)
        self._staged.sync()
        receipt = self._receipt()
        checksum = receipt.shard.xxh3_128
        if self._plan.hooks:
            self._folder.create(self._shard.statistics_path(checksum), pack_statistics(statistics))
        self._folder.create(self._shard.receipt_path(checksum), receipt.to_bytes())
        self._staged.publish()
        return receipt

    def discard(self) -> None:
        self._staged.discard()

    def _receipt(self) -> Receipt:
        samples = self._samples
        for name in () if samples else (JSON_MEMBER, *self._selections.vectors, *self._layout):
            self._offsets[name] = []
        rows = {
            name: sum(self._sizes[hook.members[0]]) // hook.layout[0].row_bytes
            for name, hook in self._plan.hooks.items()
        }
        own_special: dict[str, list[int]] = {}
        own_first: dict[str, int] = {}
        special_rows, first_rows = [], 0
        for _, names in self._selections.alike if samples else ():
            special, first = _special_and_first_rows(self._selections, names[0], samples)
            if self._plan.hooks[names[0]].has_own_rows:
                own_special |= dict.fromkeys(names, special)
                own_first |= {name: first for name in names if self._plan.hooks[name].is_loss}
            else:
                special_rows, first_rows = special, first
        entry = ShardEntry(
            path=self._shard.path,
            split=self._shard.lane.split,
            sequences=len(samples),
            tokens=sum(self._sizes.get(TOKENS_MEMBER, [])) // 4,
            bytes=self.bytes,
            xxh3_128=self._checksum.hexdigest(),
            rows=rows if len(set(rows.values())) > 1 else max(rows.values(), default=0),
            special_rows=len(special_rows),
            sample_sum=sample_sum(self._shard.lane, samples),
            own_special_rows={name: len(special) for name, special in own_special.items()} or None,
        )
        return Receipt(
            fingerprint=self._plan.fingerprint,
            shard=entry,
            cursor=None if self._cursor is None else dict(self._cursor),
            input_digest=input_digest(sample.identity for sample in samples),
            ordinals=[sample.ordinal for sample in samples],
            members={
                name: MemberIndex(offsets=at, sizes=self._sizes[name]) for name, at in self._offsets.items()
            },
            special_rows=special_rows,
            first_rows=first_rows,
            own_special_rows=own_special or None,
            own_first_rows=own_first or None,
            undecoded=self._undecoded,
            gzip_ratios=[sample.json["gzip_ratio"] for sample in samples if "gzip_ratio" in sample.json],
        )


def _npy(array: NDArray[Any]) -> tuple[bytes, Buffer]:
    data = np.ascontiguousarray(array).data.cast("B") if array.size else b""
    return tar.npy_header(array.dtype, array.shape), data


def _special_and_first_rows(
    selections: Selections, hook: str, samples: Sequence[Sample]
) -> tuple[list[int], int]:
    """Which of a hook's rows are of special tokens, and how many are of position 0."""
    if selections.of(hook).pool:
        return [], 0
    flags, first = [np.zeros(0, bool)], 0
    for sample in samples:
        if (special := selections.special(sample, hook)) is not None:
            positions = selections.indices(sample, hook)
            flags.append(special[positions])
            first += 0 in positions[:1]
    return np.flatnonzero(np.concatenate(flags)).tolist(), first
