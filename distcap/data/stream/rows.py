"""What `capture.positions` means to the data: which tokens of a sequence get a row, and what that needs."""

import numpy as np
from numpy.typing import NDArray

from distcap.format.shard.sample import Sample
from distcap.job.model_keys import Positions


class RowSelection:
    def __init__(self, positions: Positions) -> None:
        self._positions = positions
        self.is_one_row = positions in ("last", "mean")
        """A sequence gives a single row, which should then stand for a single document."""
        self.is_pooled = positions == "mean"
        self.needs_turns = positions == "assistant"
        self.needs_last_token = positions == "last"
        self.follows_from_length = positions in ("all", "last")
        """The number of rows is known without the tokens."""

    def choose(
        self, special: NDArray[np.bool_], assistant: NDArray[np.bool_] | None
    ) -> NDArray[np.int32] | None:
        """The chosen tokens' positions; None for all of them."""
        if self._positions == "all":
            return None
        if self._positions == "last":
            return np.array([len(special) - 1], np.int32)
        return np.flatnonzero(~special if assistant is None else assistant).astype(np.int32)

    def count(self, sample: Sample) -> int:
        return 1 if self.is_one_row else sample.length if sample.positions is None else len(sample.positions)
