"""Decides how many lanes a source has, which pieces each reads, and how much of a budget each gets."""

import heapq
import itertools
from collections.abc import Sequence

from distcap.format.plan.data_plan import Lane, Piece, TokenPlan
from distcap.format.records import Split
from distcap.hashing import permutation, uniform
from distcap.job.data_keys import DataKeys

SMALL_SOURCE = 64_000_000
"""A source with fewer stored bytes is one lane, shuffled whole."""
WINDOW = 16_000_000
MAX_LANES = 1024

_WHOLE_WINDOW = 512_000_000  # Bounds the memory of a small source that unpacks to a great deal.
_ORDERED_WINDOW = 256_000
_SMALLEST_PIECE = 4_000_000
_PIECES_A_LANE = 4
_PIECES_TO_EVEN_OUT = 32


def window_bytes(total: int, shuffle: bool) -> int:
    if not shuffle:
        return _ORDERED_WINDOW
    return _WHOLE_WINDOW if total < SMALL_SOURCE else WINDOW


def wanted_lanes(total: int, needed: float) -> int:
    """A lane reads a window before its first sequence, so it should need at least one of the source."""
    if total < SMALL_SOURCE:
        return 1
    return int(max(1, min(MAX_LANES, needed // WINDOW)))


def piece_bytes(total: int, lanes: int) -> int:
    """The size to cut large files to, so that every lane draws on several places of the source."""
    if lanes == 1 and total < SMALL_SOURCE:
        return SMALL_SOURCE
    fine = max(_SMALLEST_PIECE, total // 256)
    return max(1, min(fine, total // (lanes * _PIECES_A_LANE)))


def lanes_that_even_out(pieces: int) -> int:
    """Where some pieces yield far less than others, a lane needs many of them to meet its budget."""
    return max(1, pieces // _PIECES_TO_EVEN_OUT)


def stratified_order(pieces: Sequence[Piece], seed: int) -> list[Piece]:
    """A random order of which any first part draws on each file in proportion to its pieces."""
    places: list[float] = []
    counts = [len(list(group)) for _, group in itertools.groupby(pieces, lambda piece: piece.file)]
    for file, (count, shift) in enumerate(
        zip(counts, uniform(len(counts), seed, "files").tolist(), strict=True)
    ):
        order = permutation(count, seed, "pieces", file) if count > 1 else [0]
        places += [(place + shift) / count for place in order]
    return [piece for _, piece in sorted(zip(places, pieces, strict=True), key=lambda pair: pair[0])]


def balanced_lanes(pieces: Sequence[Piece], lanes: int, seed: int) -> list[list[Piece]]:
    """Lanes of about equal bytes: each piece, largest first, goes to the lane that has least."""
    order = stratified_order(pieces, seed)
    loads = [(0, lane) for lane in range(lanes)]
    assigned: list[list[int]] = [[] for _ in range(lanes)]
    for place in sorted(range(len(order)), key=lambda place: -order[place].size):
        load, lane = loads[0]
        assigned[lane].append(place)
        heapq.heapreplace(loads, (load + max(1, order[place].size), lane))
    return [[order[place] for place in sorted(places)] for places in assigned]


def consecutive_lanes(pieces: Sequence[Piece], lanes: int) -> list[list[Piece]]:
    """Consecutive runs of about equal bytes, so that the lanes, one after another, are the source."""
    total = sum(piece.size for piece in pieces)
    assigned: list[list[Piece]] = [[]]
    before = 0
    for place, piece in enumerate(pieces):
        full = (before + piece.size / 2) * lanes > total * len(assigned)
        just_enough_left = len(pieces) - place == lanes - len(assigned)
        if assigned[-1] and len(assigned) < lanes and (full or just_enough_left):
            assigned.append([])
        assigned[-1].append(piece)
        before += piece.size
    return assigned


def apportion(count: int, weights: Sequence[int], unit: int = 1) -> list[int]:
    """Multiples of the unit that add up to the count, rounded up. Each is within a unit of its exact part."""
    weights = weights if any(weights) else [1] * len(weights)
    units, total = -(-count // unit), sum(weights)
    ends = [units * running // total * unit for running in itertools.accumulate(weights)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def token_unit(tokens: TokenPlan | None) -> int:
    """What a budget of tokens is rounded up to a multiple of."""
    return tokens.length if tokens and tokens.mode == "pack" else 1


def with_budgets(lanes: list[list[Piece]], data: DataKeys, unit: int) -> list[Lane]:
    sizes = [sum(piece.size for piece in pieces) for pieces in lanes]
    budgets: dict[Split, list[int]] = {}
    if data.validation_tokens:
        budgets["validation"] = apportion(data.validation_tokens, sizes, unit)
    if train := data.max_tokens or data.max_docs:
        budgets["train"] = apportion(train, sizes, unit if data.max_tokens else 1)
    return [
        Lane(pieces=pieces, budgets={split: amounts[lane] for split, amounts in budgets.items()})
        for lane, pieces in enumerate(lanes)
    ]
