"""Holds a stream's rows from when the model gives them until their turn comes.

Rows arrive in blocks and leave in phases of the same size. A block's rows are spread evenly, at random, over
the phases within `reach` of its own number, mirrored at both ends of the stream. So a phase mixes
`2 * reach + 1` blocks while only `reach + 1` blocks' worth of rows is held.

No order can mix more than twice the buffer and still resume within one: of the sequences that are partly
served, the unserved rows must fit in memory, and the served ones are computed again. A reservoir cannot
resume at all, since its rows stay for any length of time.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.format.plan.hooks import Member
from distcap.read.split import IntArray

BOOKKEEPING_BYTES = 32
"""For each row that is held: its phase, its number, and temporaries."""

_FREE = -1
_USUAL_PORTION = 4096  # Fewer rows would leave many of the model's batches part-filled.
_MOST_REACH = 31
MOST_ROWS = 2**23


class Phases(NamedTuple):
    rows: int
    """Of a block, and of a phase."""
    reach: int
    portion: int
    """The most rows that the model gives in one go."""

    @classmethod
    def within(cls, rows: int, longest: int) -> "Phases":
        """The best that fit so many rows, or else that hold two sequences of `longest` rows."""
        rows = min(rows, MOST_ROWS)
        wanted = max(1, rows // 32, min(rows // 16, _USUAL_PORTION))
        # A power of two, as the model's batches are, so that none is left part-filled.
        portion = max(1 << (wanted.bit_length() - 1), longest)
        waiting = max(rows - 2 * portion, 2 * longest, 6)
        choices = (
            cls(waiting // (reach + 1) // (2 * reach + 1) * (2 * reach + 1), reach, portion)
            for reach in range(1, _MOST_REACH + 1)
        )
        return max(choices, key=lambda phases: phases.mixed_rows)

    @property
    def mixed_rows(self) -> int:
        """The stretch of the stream that a phase draws on."""
        return (2 * self.reach + 1) * self.rows

    @property
    def held_rows(self) -> int:
        """Those that wait for their phase, and a portion that was loaded past them."""
        return (self.reach + 1) * self.rows + self.portion

    @property
    def peak_rows(self) -> int:
        """With the model's copy of a portion."""
        return self.held_rows + self.portion


class ShuffleBuffer:
    def __init__(
        self, layout: Sequence[Member], phases: Phases, spare_rows: int, seed: Sequence[int], first_phase: int
    ) -> None:
        """`spare_rows` wait between phases for a batch to fill. Rows of earlier phases are not kept."""
        self._phases, self._seed, self._first_phase = phases, seed, first_phase
        slots = phases.held_rows + spare_rows
        self.members = {member.name: np.empty((slots, member.columns), member.dtype) for member in layout}
        self._due = np.full(slots, _FREE, np.int32)
        self._numbers = np.empty(slots, np.int64)
        self._free: IntArray = np.empty(0, np.int64)
        self._phases_of_block = lru_cache(2)(lambda block: _phases_of_block(phases, block, seed))
        self.arrived = 0
        """Rows so far, kept or not."""

    def add(self, members: Mapping[str, NDArray[Any]], which: IntArray) -> None:
        """Those rows of each member, as the stream's next."""
        numbers = self.arrived + np.arange(len(which))
        self.arrived += len(which)
        blocks, offsets = np.divmod(numbers, self._phases.rows)
        due = np.empty(len(which), np.int64)
        for block in range(blocks[0], blocks[-1] + 1) if len(which) else ():
            due[blocks == block] = self._phases_of_block(block)[offsets[blocks == block]]
        kept = due >= self._first_phase
        which, slots = which[kept], self._slots(int(kept.sum()))
        self._due[slots], self._numbers[slots] = due[kept], numbers[kept]
        for name, array in self.members.items():
            array[slots] = members[name] if len(which) == len(members[name]) else members[name][which]

    def _slots(self, count: int) -> IntArray:
        if len(self._free) < count:
            self._free = np.flatnonzero(self._due == _FREE)
        if len(self._free) < count:  # An array as input can give far more rows than the first one did.
            self._due = np.append(self._due, np.full(count, _FREE, np.int32))
            self._numbers = np.pad(self._numbers, (0, count))
            self.members = {name: np.pad(array, ((0, count), (0, 0))) for name, array in self.members.items()}
            self._free = np.flatnonzero(self._due == _FREE)
        slots, self._free = self._free[:count], self._free[count:]
        return slots

    def end(self) -> int:
        """No more rows come. Returns the number of phases."""
        phases = -(-self.arrived // self._phases.rows)
        if phases:
            late = self._due >= phases
            folded = self._due[late] % (2 * phases)
            self._due[late] = np.minimum(folded, 2 * phases - 1 - folded)
        return phases

    def rows_before(self, phase: int) -> int:
        """How many of the stream's rows belong to earlier phases."""
        return self.arrived - int((self._due >= phase).sum())

    def slots_of(self, phase: int) -> IntArray:
        """In the order in which they are served, which does not depend on where each row happens to lie."""
        slots = np.flatnonzero(self._due == phase)
        slots = slots[np.argsort(self._numbers[slots])]
        return np.random.default_rng([1, phase, *self._seed]).permutation(slots)

    def release(self, slots: IntArray) -> None:
        self._due[slots] = _FREE


def _phases_of_block(phases: Phases, block: int, seed: Sequence[int]) -> IntArray:
    """The phase of each of a block's rows, if the stream has no end."""
    parts = np.random.default_rng([0, block, *seed]).permutation(phases.rows) % (2 * phases.reach + 1)
    due = block + parts - phases.reach
    return np.where(due < 0, -1 - due, due)
