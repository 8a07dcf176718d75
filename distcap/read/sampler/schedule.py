"""Cuts an epoch into each rank's batches, and those into fills: the rows that are in memory together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from distcap.errors import DistcapError
from distcap.job.quantities import counted


class Fill(NamedTuple):
    epoch: int
    start: int
    stop: int
    """A range of the epoch's order."""
    batches: range
    """Those of the rank's epoch that are served from it."""


@dataclass(frozen=True)
class Schedule:
    """One rank's part of every epoch. Ranks take consecutive ranges of the order."""

    first: int
    rows: int
    batches: int
    batch_size: int
    fills: int

    @classmethod
    def of(
        cls, rows: int, batch_size: int, rank: int, world_size: int, drop_last: bool, fill_rows: int
    ) -> Self:
        ranks = f" on each of {world_size} ranks" if world_size > 1 else ""
        if drop_last:
            if rows < batch_size * world_size:
                raise DistcapError(
                    f"{counted(rows, 'row')} cannot fill a batch of {batch_size:,}{ranks}. "
                    "Lower batch_size, or leave out drop_last."
                )
            rows -= rows % (batch_size * world_size)
        batches = -(-rows // (batch_size * world_size))
        if rows // world_size < batches:
            raise DistcapError(
                f"{counted(rows, 'row')} cannot make equally many batches{ranks}. "
                "Use fewer ranks, or set drop_last=True."
            )
        first, after = rows * rank // world_size, rows * (rank + 1) // world_size
        return cls(first, after - first, batches, batch_size, -(-batches // max(1, fill_rows // batch_size)))

    def start_of(self, batch: int) -> int:
        """Where a batch begins in the order. A rank that is a row short leaves one for its last batch."""
        return self.first + min(batch * self.batch_size, self.rows - (self.batches - batch))

    @property
    def least_fill_rows(self) -> int:
        """The same on every rank, since it counts a last batch as whole."""
        return self.batches // self.fills * self.batch_size

    @property
    def most_fill_rows(self) -> int:
        return min(self.rows, -(-self.batches // self.fills) * self.batch_size)

    def fills_from(self, start: int, epochs: int | None) -> Iterator[Fill]:
        """From batch number `start`, counted through all epochs. Fills are even, so each mixes as well."""
        first_epoch, batch = divmod(start, self.batches)
        for epoch in itertools.count(first_epoch) if epochs is None else range(first_epoch, epochs):
            for fill in range(((batch + 1) * self.fills - 1) // self.batches, self.fills):
                low, high = (n * self.batches // self.fills for n in (fill, fill + 1))
                yield Fill(epoch, self.start_of(low), self.start_of(high), range(max(low, batch), high))
            batch = 0
