"""Holds a stream's rows from when the model gives them until their turn comes.

Rows arrive in blocks and leave in rounds of the same size. A block's rows are dealt out evenly, at random, to
the rounds within `reach` of its own number, mirrored at both ends of the stream. So a round mixes
`2 * reach + 1` blocks while only `reach + 1` blocks' worth of rows is held. A reservoir would mix a little
more, but its rows stay for any length of time, and resuming it would take the model over many buffers.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.format.plan.hooks import Member
from distcap.read.split import IntArray

BOOKKEEPING_BYTES = 32
"""For each row that is held: its round, its number, and temporaries."""

_FREE = -1
_USUAL_BLOCK_ROWS = 4096  # Fewer would leave many of the model's batches part-filled.
_LEAST_REACH, _MOST_REACH = 7, 31
_MOST_ROWS = 2**23


class Rounds(NamedTuple):
    rows: int
    """Of a block, and of a round."""
    reach: int

    @classmethod
    def within(cls, rows: int, longest: int) -> "Rounds":
        """The best that fit so many rows, or the smallest whose blocks hold a sequence of `longest` rows."""
        rows = min(rows, _MOST_ROWS)
        reach = min(max(rows // max(_USUAL_BLOCK_ROWS, longest) - 3, _LEAST_REACH), _MOST_REACH)
        parts = 2 * reach + 1
        return cls(max(rows // (reach + 3) // parts, -(-longest // parts)) * parts, reach)

    @property
    def peak_rows(self) -> int:
        """Those that wait for their round, a block that was loaded past them, and the model's copy of it."""
        return (self.reach + 3) * self.rows


class ShuffleBuffer:
    def __init__(
        self, layout: Sequence[Member], rounds: Rounds, spare_rows: int, seed: Sequence[int], first_round: int
    ) -> None:
        """`spare_rows` wait between rounds for a batch to fill. Rows of earlier rounds are not kept."""
        self._rounds, self._seed, self._first_round = rounds, seed, first_round
        slots = (rounds.reach + 2) * rounds.rows + spare_rows
        self.members = {member.name: np.empty((slots, member.columns), member.dtype) for member in layout}
        self._due = np.full(slots, _FREE, np.int32)
        self._numbers = np.empty(slots, np.int64)
        self._free: IntArray = np.empty(0, np.int64)
        self._dealt = lru_cache(2)(lambda block: _dealt(rounds, block, seed))
        self.arrived = 0
        """Rows so far, kept or not."""

    def add(self, members: Mapping[str, NDArray[Any]], which: IntArray) -> None:
        """Those rows of each member, as the stream's next."""
        numbers = self.arrived + np.arange(len(which))
        self.arrived += len(which)
        blocks, offsets = np.divmod(numbers, self._rounds.rows)
        due = np.empty(len(which), np.int64)
        for block in range(blocks[0], blocks[-1] + 1) if len(which) else ():
            due[blocks == block] = self._dealt(block)[offsets[blocks == block]]
        kept = due >= self._first_round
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
        """No more rows come. Returns the number of rounds."""
        rounds = -(-self.arrived // self._rounds.rows)
        if rounds:
            late = self._due >= rounds
            folded = self._due[late] % (2 * rounds)
            self._due[late] = np.minimum(folded, 2 * rounds - 1 - folded)
        return rounds

    def rows_before(self, round_: int) -> int:
        """How many of the stream's rows belong to earlier rounds."""
        return self.arrived - int((self._due >= round_).sum())

    def slots_of(self, round_: int) -> IntArray:
        """In the order in which they are served, which does not depend on where each row happens to lie."""
        slots = np.flatnonzero(self._due == round_)
        slots = slots[np.argsort(self._numbers[slots])]
        return np.random.default_rng([1, round_, *self._seed]).permutation(slots)

    def release(self, slots: IntArray) -> None:
        self._due[slots] = _FREE


def _dealt(rounds: Rounds, block: int, seed: Sequence[int]) -> IntArray:
    """The round of each of a block's rows, if the stream has no end."""
    parts = np.random.default_rng([0, block, *seed]).permutation(rounds.rows) % (2 * rounds.reach + 1)
    due = block + parts - rounds.reach
    return np.where(due < 0, -1 - due, due)
