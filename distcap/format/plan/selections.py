"""An output's rows hook by hook: which positions each has, and the members that list them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.format.names import MASK_MEMBER, POSITIONS_MEMBER, TOKENS_MEMBER
from distcap.format.plan.geometry import Geometry
from distcap.format.plan.hooks import HookRecord
from distcap.format.row_selection import Flags, RowSelection, S, Selectable

ID_DTYPE: np.dtype[Any] = np.dtype("<i4")
MASK_DTYPE: np.dtype[Any] = np.dtype(np.bool_)


def seconds_of(sample: Selectable) -> float | None:
    """A clip's length. None for an image."""
    seconds: float | None = sample.json["docs"][0].get("seconds")
    return seconds


def chosen_in(geometry: Geometry, rows: RowSelection, sample: Selectable) -> NDArray[np.int32]:
    """The positions that a selection takes of an image or a clip."""
    seconds = seconds_of(sample)
    return rows.among(geometry.special_at(seconds), end=geometry.unpadded(seconds))


class Selections:
    def __init__(
        self, hooks: Mapping[str, HookRecord], default: RowSelection, mask: RowSelection | None = None
    ) -> None:
        self.hooks, self.default, self.mask = hooks, default, mask

    def of(self, hook: str) -> RowSelection:
        record = self.hooks[hook]
        if record.positions is None:
            return self.default
        return RowSelection(record.positions, record.pool, is_own=True)

    def positions_member(self, hook: str) -> str | None:
        """The member that lists the positions of a hook's rows. None if they count from 0, or are pooled."""
        if not self.of(hook).stores_positions:
            return None
        return f"{hook}.{POSITIONS_MEMBER}" if self.hooks[hook].has_own_rows else POSITIONS_MEMBER

    @cached_property
    def alike(self) -> list[tuple[RowSelection, list[str]]]:
        """The hooks that have the same rows in every sample, so that each choice is made once."""
        groups: dict[object, tuple[RowSelection, list[str]]] = {}
        for name, record in self.hooks.items():
            rows = self.of(name)
            groups.setdefault((rows, rows.is_own, record.geometry, record.rows), (rows, []))[1].append(name)
        return list(groups.values())

    @cached_property
    def _listing(self) -> list[tuple[str, list[str]]]:
        """For each group of hooks that list their own positions: one of them, and all their members."""
        return [
            (names[0], [f"{name}.{POSITIONS_MEMBER}" for name in names])
            for rows, names in self.alike
            if rows.stores_positions and self.hooks[names[0]].has_own_rows
        ]

    @property
    def vectors(self) -> dict[str, np.dtype[Any]]:
        """The members with one axis that a sample has beyond its tokens and the job's positions."""
        own = {member: ID_DTYPE for _, members in self._listing for member in members}
        return ({MASK_MEMBER: MASK_DTYPE} if self.mask else {}) | own

    def special(self, sample: Selectable, hook: str) -> Flags | None:
        """For each of the hook's positions. None for arrays, of which nothing is known."""
        geometry = self.hooks[hook].geometry
        return sample.special if geometry is None else geometry.special_at(seconds_of(sample))

    def indices(self, sample: Selectable, hook: str) -> NDArray[np.int32]:
        """The positions that the hook's rows are made of."""
        if (geometry := self.hooks[hook].geometry) is None:
            return self.of(hook).indices(sample)
        return chosen_in(geometry, self.of(hook), sample)

    def with_rows(self, sample: S) -> S | None:
        """An image or a clip, unless a hook finds no position in it. For lanes, which know no hooks."""
        return sample if all(len(self.indices(sample, names[0])) for _, names in self.alike) else None

    def counts(self, sample: Selectable) -> tuple[int, ...]:
        """The stored rows of each group in `alike`."""
        return tuple(self._count(sample, names[0], rows) for rows, names in self.alike)

    def count(self, sample: Selectable, hook: str) -> int:
        return self._count(sample, hook, self.of(hook))

    def _count(self, sample: Selectable, hook: str, rows: RowSelection) -> int:
        record = self.hooks[hook]
        if record.geometry is None:
            return record.rows or rows.count(sample)
        return 1 if rows.pool else len(self.indices(sample, hook))

    @cached_property
    def _row_bytes(self) -> list[int]:
        return [sum(self.hooks[name].row_bytes for name in names) for _, names in self.alike]

    def captured_bytes(self, sample: Selectable) -> int:
        return sum(count * size for count, size in zip(self.counts(sample), self._row_bytes, strict=True))

    def members(self, sample: Any) -> dict[str, NDArray[Any]]:
        """What a shard keeps of a `Sample`'s input. Arrays are not kept: the source has them."""
        given = {TOKENS_MEMBER: sample.tokens, POSITIONS_MEMBER: sample.positions}
        members = {name: ids.astype(ID_DTYPE, copy=False) for name, ids in given.items() if ids is not None}
        if self.mask:
            members[MASK_MEMBER] = self.mask.mask(sample)
        for hook, names in self._listing:
            members |= dict.fromkeys(names, self.indices(sample, hook).astype(ID_DTYPE, copy=False))
        return members
