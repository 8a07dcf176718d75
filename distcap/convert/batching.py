"""Groups a stream into batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_batches(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_items: int = 10_000
) -> Iterator[list[T]]:
    """An item that is larger than `max_size` makes a batch of its own."""
    batch: list[T] = []
    size = 0
    for item in items:
        size += size_of(item)
        if batch and (size > max_size or len(batch) >= max_items):
            yield batch
            batch, size = [], size_of(item)
        batch.append(item)
    if batch:
        yield batch
