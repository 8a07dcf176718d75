"""An output opened for reading: its manifest, statistics, and the members of its shards."""

import contextlib
import functools
import io
import json
import time
import zipfile
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from distcap.errors import DistcapError, FailureError
from distcap.format.names import JSON_MEMBER, MASK_MEMBER, POSITIONS_MEMBER, TOKENS_MEMBER
from distcap.format.output.manifest import Manifest, find_manifest
from distcap.format.output.merge import assemble_so_far
from distcap.format.plan.job_plan import read_plan
from distcap.format.plan.selections import ID_DTYPE, MASK_DTYPE
from distcap.format.records import REPAIR, DamageError, damaged, parse_record, read_required
from distcap.format.shard.receipt import Receipt, ShardEntry, read_receipt
from distcap.format.shard.sample import DocSpan, SampleJson
from distcap.format.shard.statistics import STATISTICS_PATH, statistics_archive
from distcap.storage.byte_ranges import coalesce
from distcap.storage.cache import ByteCache
from distcap.storage.folder import Folder
from distcap.storage.opening import open_folder
from distcap.storage.remote import RemoteFolder
from distcap.storage.retry import DEFAULT_RETRY_SECONDS

GAP_BYTES = 32_000  # Reading across a gap this small is cheaper than another request.
_REQUEST_BYTES = 16_000_000
_LOCAL_READ_BYTES = 1_000_000  # Larger buffers come fresh from the kernel each time.
_VERSION_SECONDS = 60  # How long the cache trusts that a shard has not been written anew.
_required_fields = itemgetter(*DocSpan.__required_keys__)


OnProgress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


class StoredSample(NamedTuple):
    ordinal: int
    json: SampleJson
    tokens: NDArray[np.int32] | None
    positions: NDArray[np.int32] | None
    members: dict[str, NDArray[Any]]
    """Of the hooks that were asked for, still encoded, and read-only."""
    mask: NDArray[np.bool_] | None
    hook_positions: dict[str, NDArray[np.int32]]
    """The positions of each of those hooks that has them in a member."""

    def positions_of(self, hook: str, rows: int) -> NDArray[np.int32]:
        """Of each of a hook's rows. A pooled row has 0."""
        return self.hook_positions[hook] if hook in self.hook_positions else np.arange(rows, dtype=np.int32)


class Output:
    def __init__(
        self, folder: Folder, manifest: Manifest, archive: bytes | None = None, cache: ByteCache | None = None
    ) -> None:
        self.folder, self.manifest, self._archive = folder, manifest, archive
        self.cache = cache if isinstance(folder, RemoteFolder) else None
        self._cache_keys: dict[str, tuple[float, str]] = {}

    @classmethod
    def open(
        cls,
        url: str,
        options: Mapping[str, Any] | None = None,
        *,
        partial: bool = False,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        cache: ByteCache | None = None,
    ) -> Self:
        folder = open_folder(url, options, retry_seconds)
        if manifest := find_manifest(folder):
            return cls(folder, manifest, cache=cache)
        plan = read_plan(folder)
        if not partial:
            raise DistcapError(
                f"{folder.name} has no manifest yet. `distcap merge {folder.name}` writes it or says what is "
                "missing; in Python, load(..., partial=True) reads the shards that are finished."
            )
        manifest, statistics = assemble_so_far(folder, plan)
        return cls(folder, manifest, statistics_archive(statistics), cache)

    def shards(self, split: str) -> list[ShardEntry]:
        if split not in self.manifest.totals:
            splits = " and ".join(self.manifest.totals)
            raise DistcapError(f"{self.folder.name} has no split {split!r}, only {splits}.")
        return [entry for entry in self.manifest.shards if entry.split == split]

    def statistics(self, split: str, hook: str, rows: str = "all") -> dict[str, NDArray[Any]]:
        """The fields of `statistics.summarised`, over `all` or `content` rows. Empty if there are none."""
        if self._archive is None:
            self._archive = read_required(self.folder, STATISTICS_PATH)
        prefix = f"{split}/{hook}/{rows}/"
        try:
            with np.load(io.BytesIO(self._archive)) as archive:
                return {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}
        except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
            raise damaged(self.folder, STATISTICS_PATH, f"is damaged ({error})") from None

    def receipt(self, entry: ShardEntry) -> Receipt:
        """Read anew on each call, and checked against the manifest."""
        if self.cache is None:
            return self._fetch_receipt(entry)
        name = f"{self._cache_key(entry)}/receipt"
        raw = self.cache.whole(name, lambda: self._fetch_receipt(entry).to_bytes())
        return parse_record(Receipt, raw, self.cache.folder.where(name))

    def _fetch_receipt(self, entry: ShardEntry) -> Receipt:
        receipt = read_receipt(self.folder, entry.shard, entry.xxh3_128)
        if receipt.shard != entry or not self._indexes_every_row(receipt):
            raise DamageError(
                f"the receipt of {self.folder.where(entry.path)} contradicts the manifest", remedy=REPAIR
            )
        return receipt

    def _indexes_every_row(self, receipt: Receipt) -> bool:
        return all(
            member.name in receipt.members
            and sum(receipt.members[member.name].sizes) == receipt.shard.rows_of(name) * member.row_bytes
            for name, hook in self.manifest.hooks.items()
            for member in hook.layout
        )

    def damaged(self, entry: ShardEntry, state: str) -> DamageError:
        return damaged(self.folder, entry.path, state)

    def read(self, entry: ShardEntry, start: int, end: int) -> bytes | memoryview:
        """Exactly these bytes of a shard."""
        if self.cache is None:
            return self._fetch(entry, start, end)
        fetch = functools.partial(self._fetch_to_keep, entry)
        return self.cache.read(self._cache_key(entry), entry.bytes, start, end, fetch)

    def _cache_key(self, entry: ShardEntry) -> str:
        """The checksum is not enough: a damaged shard is listed with that of the one that repairs it."""
        assert isinstance(self.folder, RemoteFolder)
        asked, key = self._cache_keys.get(entry.path, (0, ""))
        if abs(time.time() - asked) >= _VERSION_SECONDS:
            try:
                key = xxhash.xxh3_128_hexdigest(entry.to_bytes() + self.folder.version(entry.path).encode())
            except FileNotFoundError:
                raise self.damaged(entry, "is missing") from None
            self._cache_keys[entry.path] = time.time(), key
        return key

    def _fetch_to_keep(self, entry: ShardEntry, start: int, end: int) -> bytes:
        """A receipt is named by its shard's checksum, so while it is there the shard is the manifest's."""
        content = self._fetch(entry, start, end)
        if not self.folder.exists(entry.shard.receipt_path(entry.xxh3_128)):
            raise FailureError(
                f"{self.folder.where(entry.path)} was replaced after it was loaded", remedy="Load it again."
            )
        return content

    def _fetch(self, entry: ShardEntry, start: int, end: int) -> bytes:
        try:
            content = self.folder.read(entry.path, start, end)
        except FileNotFoundError:
            raise self.damaged(entry, "is missing") from None
        if len(content) != end - start:
            raise self.damaged(entry, "is cut short")
        return content

    def samples(
        self,
        entry: ShardEntry,
        hooks: Sequence[str] = (),
        which: Sequence[int] | None = None,
        receipt: Receipt | None = None,
        located: Sequence[str] = (),
    ) -> Iterator[StoredSample]:
        """A shard's samples, or those at the rising indices `which`. Other hooks' bytes are not fetched.

        Of the hooks that are `located`, only the positions are.
        """
        receipt = receipt or self.receipt(entry)
        which = range(entry.sequences) if which is None else which
        layout = {member.name: member for hook in hooks for member in self.manifest.hooks[hook].layout}
        selections = self.manifest.selections
        listing = {hook: name for hook in (*hooks, *located) if (name := selections.positions_member(hook))}
        vectors = dict.fromkeys((TOKENS_MEMBER, POSITIONS_MEMBER, *listing.values()), ID_DTYPE)
        vectors |= {MASK_MEMBER: MASK_DTYPE} if selections.mask else {}
        wanted = {JSON_MEMBER, *vectors, *layout}
        indexes = {name: index for name, index in receipt.members.items() if name in wanted}
        ranges = [(index.offsets[i], index.sizes[i]) for i in which for index in indexes.values()]
        contents = self._read_ranges(entry, ranges)
        for i in which:
            raw = {name: next(contents) for name in indexes}
            try:
                ids = {n: np.frombuffer(raw[n], dtype) for n, dtype in vectors.items() if n in raw}
                listed = {hook: ids[name] for hook, name in listing.items()}
                members = {
                    n: np.frombuffer(raw[n], m.dtype).reshape(-1, m.columns) for n, m in layout.items()
                }
            except (ValueError, KeyError):
                raise self.damaged(entry, "is damaged") from None
            (sample_json,) = self.sample_jsons(entry, [bytes(raw[JSON_MEMBER])])
            tokens, positions, mask = (ids.get(n) for n in (TOKENS_MEMBER, POSITIONS_MEMBER, MASK_MEMBER))
            yield StoredSample(receipt.ordinals[i], sample_json, tokens, positions, members, mask, listed)

    def contents(self, receipt: Receipt, members: Container[str]) -> dict[str, list[bytes]]:
        """Each sample's bytes in those of these small members that the shard has."""
        indexes = {name: index for name, index in receipt.members.items() if name in members}
        if not indexes:
            return {}
        # They lie side by side, so each sample takes one range. Offsets and ends are [members, samples].
        offsets = np.array([index.offsets for index in indexes.values()], np.int64)
        ends = offsets + np.array([index.sizes for index in indexes.values()], np.int64)
        firsts = offsets.min(axis=0)
        ranges = list(zip(firsts.tolist(), (ends.max(axis=0) - firsts).tolist(), strict=True))
        found: dict[str, list[bytes]] = {name: [] for name in indexes}
        most = _REQUEST_BYTES if isinstance(self.folder, RemoteFolder) else _LOCAL_READ_BYTES
        for start, end, covered in coalesce(ranges, GAP_BYTES, most):
            content = bytes(self.read(receipt.shard, start, end))
            cuts = ((edges[:, covered] - start).tolist() for edges in (offsets, ends))
            for parts, lows, highs in zip(found.values(), *cuts, strict=True):
                parts += [content[low:high] for low, high in zip(lows, highs, strict=True)]
        return found

    def sample_jsons(self, entry: ShardEntry, raws: Sequence[bytes]) -> list[SampleJson]:
        """Parsed as one list, since a call costs as much as a small sample does."""
        with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            parsed: list[SampleJson] = json.loads(f"[{b','.join(raws).decode()}]")
            deque(map(_required_fields, chain.from_iterable(map(itemgetter("docs"), parsed))), maxlen=0)
            if len(parsed) == len(raws):
                return parsed
        raise self.damaged(entry, "is damaged")

    def _read_ranges(self, entry: ShardEntry, ranges: Sequence[tuple[int, int]]) -> Iterator[memoryview]:
        """Each (offset, size), with near neighbours fetched in one request."""
        for start, end, covered in coalesce(ranges, GAP_BYTES, _REQUEST_BYTES):
            content = memoryview(self.read(entry, start, end))
            for offset, size in ranges[covered]:
                yield content[offset - start : offset - start + size]
