"""Which rows a sample gives. Everything that depends on `positions` and `pool` asks this one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from distcap.job.keys.rows import Match, Pool, Positions, Span, parse_slice

Flags = NDArray[np.bool_]
Reduction = Literal["mean", "max"]
Runs = list[list[int]]
"""`[start, end]` of each stretch of consecutive tokens."""

TURN_MARKS = ("assistant", "user", "response")


class Selectable(Protocol):
    """What a `Sample` has that decides its rows."""

    @property
    def length(self) -> int: ...
    @property
    def special(self) -> Flags | None: ...
    @property
    def positions(self) -> NDArray[np.int32] | None: ...
    @property
    def probe_positions(self) -> NDArray[np.int32] | None: ...
    @property
    def json(self) -> Mapping[str, Any]: ...


S = TypeVar("S", bound=Selectable)


@dataclass(init=False, unsafe_hash=True)
class RowSelection:
    positions: Positions
    """Never `mean`, which is `content` with a pool."""
    pool: Reduction | None
    last_only: bool
    """`pool: last`. Its row is one token's, so it has a position like any other."""
    is_own: bool = field(compare=False)
    """A hook's own, rather than the job's, whose positions `Sample.positions` lists."""

    def __init__(self, positions: Positions, pool: Pool | None = None, *, is_own: bool = False) -> None:
        if positions == "mean":
            positions, pool = "content", pool or "mean"
        if pool == "last" and positions in ("all", "last"):
            positions, pool = "last", None
        self.positions, self.is_own = positions, is_own
        self.pool, self.last_only = None if pool == "last" else pool, pool == "last"
        self._bounds = _as_slice(positions)

    def __str__(self) -> str:
        positions, pool = self.keys
        return f"{positions} with pool: {pool}" if pool else str(positions)

    @property
    def keys(self) -> tuple[Positions, Pool | None]:
        """`positions` and `pool`, in the first release's words where it has any."""
        if (self.positions, self.pool) == ("content", "mean"):
            return "mean", None
        return self.positions, "last" if self.last_only else self.pool

    @property
    def fits_format_1(self) -> bool:
        return self.keys in [(name, None) for name in ("all", "content", "last", "mean", "assistant")]

    @property
    def is_every_token(self) -> bool:
        return self.positions == "all" and not self.pool

    @property
    def stores_positions(self) -> bool:
        return not self.pool and (self.is_own or not self.is_every_token)

    @property
    def covers_the_text(self) -> bool:
        """Every token that stands for a byte of the source is chosen."""
        return self.positions in ("all", "content") and not self.last_only

    @property
    def is_one_row(self) -> bool:
        is_index = isinstance(self.positions, int) or self.positions in ("first", "last")
        return is_index or self.last_only or self.pool is not None

    @property
    def grows_with_length(self) -> bool:
        """A longer sequence has more rows. Otherwise they stand for a document, which must be alone in it."""
        if self.is_one_row or self.columns:
            return False
        bounds = self._bounds
        return bounds is None or ((bounds.start or 0) >= 0 and (bounds.stop is None or bounds.stop < 0))

    @property
    def follows_from_length(self) -> bool:
        """The rows are known without the tokens."""
        return self.positions == "all" or self._bounds is not None

    @property
    def mark(self) -> str | None:
        """What the lane must find in the text, by its name in a sample's `marks`."""
        if isinstance(self.positions, Match | Span):
            return str(self.positions)
        name = "response" if self.positions == "prompt" else str(self.positions)
        return name if name in TURN_MARKS else None

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that say where in a document the tokens are."""
        if isinstance(self.positions, Match):
            return (self.positions.match,)
        return self.positions.span if isinstance(self.positions, Span) else ()

    @property
    def counts_from_the_end(self) -> bool:
        """Cutting off a document's end would move it onto other tokens."""
        if (bounds := self._bounds) is None:
            return self.last_only and not self.columns
        is_open = bounds.stop is None or bounds.stop < 0
        return (bounds.start or 0) < 0 or (self.last_only and is_open)

    @property
    def counts_from_the_start(self) -> bool:
        """Likewise for its start."""
        return self._bounds is not None and (self._bounds.stop or 0) > 0

    @property
    def depends_on_length(self) -> bool:
        """Whether a token is chosen can change when others are appended."""
        bounds = self._bounds
        return self.last_only or (bounds is not None and min(bounds.start or 0, bounds.stop or 0) < 0)

    def among(self, special: Flags, marked: Flags | None = None, end: int | None = None) -> NDArray[np.int32]:
        """The chosen positions, rising. Indices count among the first `end`: the rest are padding."""
        if self._bounds is not None:
            chosen = np.arange(*self._bounds.indices(len(special) if end is None else end))
        elif self.mark is not None:
            assert marked is not None, f"only a sample's marks can tell {self}"
            chosen = np.flatnonzero(~marked if self.positions == "prompt" else marked)
        else:
            chosen = np.flatnonzero(~special) if self.positions == "content" else np.arange(len(special))
        return chosen[-1 if self.last_only else 0 :].astype(np.int32)

    def choose(self, sample: Selectable) -> NDArray[np.int32]:
        """The chosen tokens' positions, from the tokens and the JSON alone."""
        if sample.probe_positions is not None and not self.covers_the_text:
            return sample.probe_positions
        special = np.zeros(sample.length, bool) if sample.special is None else sample.special
        mark = self.mark
        return self.among(special, None if mark is None else marked_in(sample.json, mark, sample.length))

    def mask(self, sample: Selectable) -> Flags:
        flags = np.zeros(sample.length, bool)
        flags[self.choose(sample)] = True
        return flags

    def with_positions(self, sample: S) -> S:
        """The sample with `positions` as this, the job's own selection, has them."""
        positions = self.choose(sample) if self.stores_positions else None
        return replace(sample, positions=positions)  # type: ignore[type-var]

    def indices(self, sample: Selectable) -> NDArray[np.int32]:
        """The positions that a finished sample's rows are made of."""
        return self.choose(sample) if self.is_own or sample.positions is None else sample.positions

    def count(self, sample: Selectable) -> int:
        """A sample's rows, for each hook that has no number of its own."""
        if self.pool:
            return 1
        is_whole = self.is_every_token and sample.positions is None
        return sample.length if is_whole else len(self.indices(sample))


def _as_slice(positions: Positions) -> slice | None:
    index = {"first": 0, "last": -1}.get(positions, positions) if isinstance(positions, str) else positions
    if isinstance(index, int):
        return slice(index, index + 1 or None)
    return parse_slice(index) if isinstance(index, str) else None


def runs_of(flags: Flags) -> Runs:
    runs: Runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    return runs


def marked_in(json: Mapping[str, Any], mark: str, length: int) -> Flags:
    flags = np.zeros(length, bool)
    if mark == "response" and "response" in json:  # The model's own, and not the earlier turns of its prompt.
        flags[json["response"]["start"] :] = True
        return flags
    for start, end in json.get("marks", {}).get(mark, ()):
        flags[start:end] = True
    return flags
