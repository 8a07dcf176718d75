"""A queue between two stages, bounded in bytes. queue.Queue counts items, and cannot be closed."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.05


class Channel(Generic[T]):
    """Whoever waits calls its `check` now and then, which raises if it should wait no longer."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: T, size: int, check: Callable[[], None]) -> None:
        with self._changed:
            # One item is always admitted, since a single sequence can be larger than the limit.
            while self._items and self._bytes + size > self._limit:
                check()
                self._changed.wait(POLL_SECONDS)
            self._items.append((item, size))
            self._bytes += size
            self._changed.notify_all()

    def close(self) -> None:
        """No more will come. What is queued can still be taken."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def take_all(self, check: Callable[[], None]) -> Iterator[T]:
        while True:
            with self._changed:
                check()
                while not self._items and not self._closed:
                    self._changed.wait(POLL_SECONDS)
                    check()
                if not self._items:
                    return
                item, size = self._items.popleft()
                self._bytes -= size
                self._changed.notify_all()
            yield item
            del item
