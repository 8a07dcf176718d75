"""Outputs read as one: one after the other, or side by side over the same tokens."""

import logging
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, decode
from distcap.job.fingerprint import differences
from distcap.read.rows import INDEX_BYTES, NO_SKIP, MemberArrays, RowReader, Skip, allocate
from distcap.read.split import IntArray, StoredSplit, by_part, describe_hooks, is_pair, part_at, starts_of

_log = logging.getLogger(__name__)
_WIDENED_BYTES = 32_000_000


class JoinedSplit:
    """One split of one or more outputs, whose sequences and rows are numbered through them all."""

    def __init__(self, parts: Sequence[StoredSplit]) -> None:
        self.parts, self.split = parts, parts[0].split
        self.name = ", ".join(part.name for part in parts)
        for other in parts[1:]:
            _require_same_hooks(parts[0], other)
        self.hooks = {name: _shared_record(parts, name) for name in parts[0].hooks}
        self.sequence_starts = starts_of(part.sequences for part in parts)
        self.sequences = int(self.sequence_starts[-1])

    def rows(self, hook: str, skip_special: bool = False) -> int:
        return sum(part.rows(hook, skip_special) for part in self.parts)

    def part_with(self, sequence: int) -> tuple[StoredSplit, int]:
        """The output that holds a sequence, and the sequence's number there."""
        part, number = part_at(self.sequence_starts, sequence)
        return self.parts[part], number


def _require_same_hooks(first: StoredSplit, other: StoredSplit) -> None:
    problem = f"{first.name} and {other.name} cannot be read one after the other"
    if odd := sorted(first.hooks.keys() ^ other.hooks.keys()):
        has, lacks = (first, other) if odd[0] in first.hooks else (other, first)
        raise DistcapError(
            f"{problem}: only {has.name} has the hook {odd[0]!r}",
            remedy=f"Capture both with the same hooks. In {lacks.name}: {describe_hooks(lacks.hooks)}",
        )
    for name, ours in first.hooks.items():
        theirs = other.hooks[name]
        if ours.width != theirs.width:
            raise DistcapError(
                f"{problem}: {name!r} has widths {ours.width:,} and {theirs.width:,}",
                remedy="Capture both from the same model.",
            )
        if _sae_files(first, name) != _sae_files(other, name):
            _log.warning("%s and %s have the latents of different SAEs in %r", first.name, other.name, name)
        if ours.store != theirs.store and (is_pair(ours) or "sign" in (ours.store, theirs.store)):
            raise DistcapError(
                f"{problem}: {name!r} is stored as {ours.store} and as {theirs.store}",
                remedy="Capture both with the same store.",
            )
    models = [split.manifest.model and split.manifest.model.name for split in (first, other)]
    if first.hooks and models[0] != models[1]:
        _log.warning("%s and %s are of different models (%s and %s)", first.name, other.name, *models)


def _shared_record(parts: Sequence[StoredSplit], name: str) -> HookRecord:
    """Rows of different stores meet in float32."""
    first = parts[0].hooks[name]
    if all(part.hooks[name].store == first.store for part in parts):
        return first
    return HookRecord.named(name, store="float32", **first.model_dump(exclude={"store", "members"}))


class JoinedReader:
    """A RowReader for each output, behind the row numbers of the whole."""

    def __init__(
        self, split: JoinedSplit, hooks: Sequence[str], skip: Skip = NO_SKIP, memory: int = INDEX_BYTES
    ) -> None:
        self.split, self.hooks = split, hooks
        self.parts = [RowReader(part, hooks, skip, memory // len(split.parts)) for part in split.parts]
        self.members = [member for hook in hooks for member in split.hooks[hook].layout]
        self.row_bytes = sum(member.row_bytes for member in self.members)
        self._row_starts = starts_of(part.rows(hooks[0]) for part in split.parts)

    def kept_starts(self) -> IntArray:
        """Of each shard, counted without the rows that are skipped."""
        return starts_of(np.concatenate([np.diff(part.kept_starts) for part in self.parts]).tolist())

    def stored_rows(self, kept_rows: IntArray) -> IntArray:
        """Sorted rows that were counted without the skipped ones, counted with them."""
        starts, rows = starts_of(part.kept_starts[-1] for part in self.parts), np.empty_like(kept_rows)
        for part, which in by_part(starts, kept_rows):
            own = self.parts[part].stored_rows(kept_rows[which] - starts[part])
            rows[which] = own + self._row_starts[part]
        return rows

    def rows_of(self, sequence: int) -> range:
        part, number = part_at(self.split.sequence_starts, sequence)
        own, first = self.parts[part].rows_of(number), int(self._row_starts[part])
        return range(first + own.start, first + own.stop)

    def sequence_at(self, row: int) -> tuple[int, int]:
        """The sequence that holds a row, and the row's offset among that sequence's rows."""
        part, own_row = part_at(self._row_starts, row)
        sequence, offset = self.parts[part].sequence_at(own_row)
        return int(self.split.sequence_starts[part]) + sequence, offset

    def allocate(self, rows: int) -> MemberArrays:
        return allocate(self.members, rows)

    def read(self, rows: IntArray, into: MemberArrays, stop: threading.Event | None = None) -> MemberArrays:
        """Put sorted rows at the top of `into`. Once `stop` is set, the rest is left unread."""
        for part, which in by_part(self._row_starts, rows):
            reader, own_rows = self.parts[part], rows[which] - self._row_starts[part]
            share = {name: array[which] for name, array in into.items()}
            if reader.members == self.members:
                reader.read(own_rows, share, stop)
            else:
                self._read_widened(reader, own_rows, share, stop or threading.Event())
        return into

    def _read_widened(
        self, reader: RowReader, rows: IntArray, into: MemberArrays, stop: threading.Event
    ) -> None:
        step = max(1, _WIDENED_BYTES // self.row_bytes)
        for first in range(0, len(rows), step):
            chunk = rows[first : first + step]
            stored = reader.read(chunk, allocate(reader.members, len(chunk)), stop)
            if stop.is_set():
                return
            for hook in self.hooks:
                own, shared = reader.split.hooks[hook], self.split.hooks[hook]
                arrays = [stored[name] for name in own.members]
                arrays = arrays if own.store == shared.store else [decode(own, arrays)]
                for name, array in zip(shared.members, arrays, strict=True):
                    into[name][first : first + step] = array


def require_same_samples(splits: Mapping[str, JoinedSplit]) -> None:
    """Outputs read side by side must hold the same tokens, which their manifests alone tell."""
    (first_name, first), *others = splits.items()
    for name, other in others:
        problem = f"{first_name!r} ({first.name}) and {name!r} ({other.name}) cannot be read side by side"
        if len(first.parts) != len(other.parts):
            raise DistcapError(
                f"{problem}: they list {len(first.parts)} and {len(other.parts)} outputs",
                remedy="Give each name its outputs in the same order.",
            )
        for pair in zip(first.parts, other.parts, strict=True):
            if reason := _difference(*pair):
                sections = ("seed", "data", "tokens")
                there, here = ({key: s.manifest.job.get(key) for key in sections} for s in pair)
                keys = "; ".join(list(differences(there, here))[:3])
                raise DistcapError(
                    f"{problem}: {reason}{keys and f' ({keys})'}",
                    remedy="Capture both with the same seed, data, tokens and capture.positions, "
                    "and let both finish.",
                )


def _difference(first: StoredSplit, other: StoredSplit) -> str | None:
    positions = [split.manifest.rows for split in (first, other)]
    if positions[0] != positions[1]:
        return f"their positions are {positions[0]} and {positions[1]}"
    if first.sequences != other.sequences:
        return f"they hold {first.sequences:,} and {other.sequences:,} sequences"
    if _sample_sum(first) != _sample_sum(other):
        return "their tokens or positions differ"
    return None


def _sample_sum(split: StoredSplit) -> int:
    return sum(int(entry.sample_sum, 16) for entry in split.entries) % 2**64


def _sae_files(split: StoredSplit, hook: str) -> object:
    model, sae = split.manifest.model, split.hooks[hook].sae
    return model and sae and (model.saes[sae].revision, model.saes[sae].files)
