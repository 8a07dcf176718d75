"""Decides how many lanes a source has, which pieces each reads, and what part of a budget each gets."""

import heapq
import itertools
import math
from collections.abc import Sequence

from distcap.hashing import permutation, uniform
from distcap.store.data_plan import Piece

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


def spread(pieces: Sequence[Piece], seed: int) -> list[Piece]:
    """A random order of which any first part draws on each file in proportion to its pieces."""
    places: list[float] = []
    counts = [len(list(group)) for _, group in itertools.groupby(pieces, lambda piece: piece.file)]
    for file, (count, shift) in enumerate(
        zip(counts, uniform(len(counts), seed, "files").tolist(), strict=True)
    ):
        turns = permutation(count, seed, "pieces", file) if count > 1 else [0]
        places += [(turn + shift) / count for turn in turns]
    return [piece for _, piece in sorted(zip(places, pieces, strict=True), key=lambda pair: pair[0])]


def deal(pieces: Sequence[Piece], lanes: int, seed: int) -> list[list[Piece]]:
    """Lanes of about equal bytes: each piece, largest first, goes to the lane that has least."""
    order = spread(pieces, seed)
    loads = [(0, lane) for lane in range(lanes)]
    hands: list[list[int]] = [[] for _ in range(lanes)]
    for place in sorted(range(len(order)), key=lambda place: -order[place].size):
        load, lane = loads[0]
        hands[lane].append(place)
        heapq.heapreplace(loads, (load + max(1, order[place].size), lane))
    return [[order[place] for place in sorted(hand)] for hand in hands]


def deal_in_order(pieces: Sequence[Piece], lanes: int) -> list[list[Piece]]:
    """Consecutive runs of about equal bytes, so that the lanes, one after another, are the source."""
    total = sum(piece.size for piece in pieces)
    hands: list[list[Piece]] = [[]]
    before = 0
    for place, piece in enumerate(pieces):
        full = (before + piece.size / 2) * lanes > total * len(hands)
        just_enough_left = len(pieces) - place == lanes - len(hands)
        if hands[-1] and len(hands) < lanes and (full or just_enough_left):
            hands.append([])
        hands[-1].append(piece)
        before += piece.size
    return hands


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Whole shares that add up to the count, each within one of its weight's exact share."""
    weights = weights if any(weights) else [1] * len(weights)
    total = sum(weights)
    ends = [count * running // total for running in itertools.accumulate(weights)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def token_budgets(tokens: int, unit: int, weights: Sequence[int]) -> list[int]:
    """Each lane's tokens, in whole multiples of the unit: a packed sequence's length, or else 1."""
    return [share * unit for share in apportion(math.ceil(tokens / unit), weights)]
