"""Decides how many lanes a source has, and which pieces each reads. No budget has a say in it."""

import heapq
import itertools
import math
from collections.abc import Sequence

from distcap.data.stream.shuffle import INTERLEAVE
from distcap.format.plan.data_plan import Piece
from distcap.hashing import permutation, uniform

SMALL_SOURCE = 64_000_000
"""A source with fewer stored bytes is one lane, shuffled whole if it fits one window."""
SCANNED_SOURCE = 2**30
"""A local source of up to this many is read from end to end for a sample."""
WINDOW = 16_000_000
MAX_LANES = 1024

_WHOLE_WINDOW = 512_000_000  # Bounds the memory of a small source that unpacks to a great deal.
_ORDERED_WINDOW = 256_000
_SMALLEST_PIECE = 4_000_000
_PIECES_A_LANE = 4
_WAVE_BYTES = 64_000_000


def window_bytes(total: int, shuffle: bool) -> int:
    if not shuffle:
        return _ORDERED_WINDOW
    return _WHOLE_WINDOW if total < SMALL_SOURCE else WINDOW


def wanted_lanes(total: int, unpacked: float) -> int:
    """A lane reads a window before its first sequence, so it should hold at least one."""
    if total < SMALL_SOURCE:
        return 1
    return int(max(1, min(MAX_LANES, unpacked // WINDOW)))


def piece_bytes(total: int, lanes: int) -> int:
    """The size to cut large files to, so that every lane draws on several places of the source."""
    if lanes == 1 and total < SMALL_SOURCE:
        return SMALL_SOURCE
    fine = max(_SMALLEST_PIECE, total // 256)
    return max(1, min(fine, total // (lanes * _PIECES_A_LANE)))


def scanned_lanes(unpacked: float) -> int:
    """Whole waves, which divide evenly among 2, 4, 8 or 16 ranks."""
    return min(MAX_LANES, INTERLEAVE * max(1, math.ceil(unpacked / _WAVE_BYTES)))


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


def waves(lanes: Sequence[Sequence[Piece]]) -> list[int]:
    """Each wave has as few lanes as draw on 16 pieces at once."""
    numbers, wave, pieces = [], 0, 0
    for lane in lanes:
        numbers.append(wave)
        pieces += len(lane)
        if pieces >= INTERLEAVE:
            wave, pieces = wave + 1, 0
    return numbers
