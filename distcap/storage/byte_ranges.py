"""Joins nearby byte ranges of a file, so that they take fewer requests."""

from collections.abc import Iterator, Sequence


def coalesce(ranges: Sequence[tuple[int, int]], gap: int, limit: int) -> Iterator[tuple[int, int, slice]]:
    """Each request's start and end, and which of the `(offset, size)` ranges it covers.

    Rising ranges at most `gap` bytes apart are joined, up to `limit` bytes. A longer range stays whole.
    """
    first = start = end = 0
    for index, (offset, size) in enumerate(ranges):
        if not index:
            start = offset
        elif not 0 <= offset - end <= gap or offset + size - start > limit:
            yield start, end, slice(first, index)
            first, start = index, offset
        end = offset + size
    if ranges:
        yield start, end, slice(first, len(ranges))
