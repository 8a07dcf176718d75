"""Which rows a sample gives. Everything that depends on `capture.positions` asks this one value."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from distcap.job.model_keys import Positions


class _HasPositions(Protocol):
    @property
    def positions(self) -> NDArray[np.int32] | None: ...


class _Sequence(_HasPositions, Protocol):
    @property
    def length(self) -> int: ...
    @property
    def special(self) -> NDArray[np.bool_] | None: ...


@dataclass(frozen=True)
class RowSelection:
    positions: Positions

    @property
    def pool(self) -> Literal["mean"] | None:
        """How the chosen tokens' rows become one."""
        return "mean" if self.positions == "mean" else None

    @property
    def is_every_token(self) -> bool:
        return self.positions == "all"

    @property
    def stores_positions(self) -> bool:
        """Each sample lists the tokens that have a row, so the input must be tokens."""
        return not (self.is_every_token or self.pool)

    @property
    def covers_the_text(self) -> bool:
        """Every token that stands for a byte of the source is chosen."""
        return self.positions in ("all", "content", "mean")

    @property
    def is_one_row(self) -> bool:
        """A sequence gives a single row, which should then stand for a single document."""
        return self.positions in ("last", "mean")

    @property
    def follows_from_length(self) -> bool:
        """The number of rows is known without the tokens."""
        return self.positions in ("all", "last")

    @property
    def needs_turns(self) -> bool:
        return self.positions == "assistant"

    @property
    def needs_last_token(self) -> bool:
        return self.positions == "last"

    def choose(
        self, special: NDArray[np.bool_], assistant: NDArray[np.bool_] | None = None
    ) -> NDArray[np.int32] | None:
        """The chosen tokens' positions; None for all of them."""
        if self.is_every_token:
            return None
        if self.needs_last_token:
            return np.array([len(special) - 1], np.int32)
        return np.flatnonzero(~special if assistant is None else assistant).astype(np.int32)

    def indices(self, sample: _Sequence) -> NDArray[Any]:
        """The positions that a finished sample's rows are made of."""
        if self.pool and sample.special is not None:
            return np.flatnonzero(~sample.special)
        return positions_of(sample, sample.length)

    def count(self, sample: _Sequence) -> int:
        """A sample's rows, for each hook that has no number of its own."""
        return 1 if self.pool else sample.length if sample.positions is None else len(sample.positions)


def positions_of(sample: _HasPositions, rows: int) -> NDArray[np.int32]:
    """Of each of a sample's rows, where they are not pooled."""
    return np.arange(rows, dtype=np.int32) if sample.positions is None else sample.positions
