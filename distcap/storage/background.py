"""Runs work on daemon threads. A ThreadPoolExecutor's threads would hold up the exit on a stalled request."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_ahead(work: Callable[[T], U], items: Iterable[T], ahead: int) -> Iterator[U]:
    """Like `map`, with up to `ahead` items being worked on at once."""
    if ahead <= 1:
        yield from map(work, items)
        return
    running: deque[Future[U]] = deque()
    for item in items:
        if len(running) == ahead:
            yield running.popleft().result()
        running.append(in_background(partial(work, item)))
    while running:
        yield running.popleft().result()


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Exactly one item ahead. No thread waits for the caller, so an abandoned iterator leaves none behind."""
    fetch = partial(next, items, None)
    coming = in_background(fetch)
    while (item := coming.result()) is not None:
        coming = in_background(fetch)
        yield item
