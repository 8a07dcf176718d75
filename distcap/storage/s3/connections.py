"""The connections that carry large uploads to S3, spread over several event loops.

s3fs runs every request on one thread, which then checksums, signs and encrypts every byte.
"""

import asyncio
import functools
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from distcap.storage.background import in_background
from distcap.storage.filesystems import filesystem

T = TypeVar("T")

CONNECTIONS = 32
_LOOPS = 8


class ConnectionPool:
    """Shared by all of a folder's uploads in one process, so it also bounds the bytes in flight."""

    def __init__(self, url: str, options: Mapping[str, Any], default_client: Any) -> None:
        self._url, self._options = url, options
        self._clients = {0: default_client}
        self._turns = itertools.count()
        self._lock = threading.Lock()
        # Lowest first, so that a slow job never pays for setting up the other clients.
        self._free: queue.PriorityQueue[int] = queue.PriorityQueue()
        for connection in range(CONNECTIONS):
            self._free.put(connection)
        self._spare: deque[bytearray] = deque()

    def submit(self, request: Callable[[Any], T]) -> Future[T]:
        """Wait for a free connection, then call `request` in the background with that one's filesystem."""
        connection = self._free.get()

        def run() -> T:
            try:
                return request(self._client(connection % _LOOPS))
            finally:
                self._free.put(connection)

        return in_background(run)

    def any_client(self) -> Any:
        """For a small request, which needs no place in the pool."""
        clients = list(self._clients.values())
        return clients[next(self._turns) % len(clients)]

    def recycle(self, buffer: bytearray) -> None:
        self._spare.append(buffer)

    def buffer(self, size: int) -> bytearray:
        """A recycled one, or else an empty one. Faulting fresh pages in takes longer than filling them."""
        try:
            buffer = self._spare.pop()
        except IndexError:
            return bytearray()
        return buffer if len(buffer) == size else bytearray()

    def _client(self, loop: int) -> Any:
        with self._lock:
            if loop not in self._clients:
                # fsspec's instance cache cannot tell one loop from another.
                own = {"loop": _event_loop(os.getpid(), loop), "skip_instance_cache": True}
                self._clients[loop] = filesystem(self._url, {**self._options, **own})[0]
            return self._clients[loop]


@functools.cache
def _event_loop(process: int, number: int) -> asyncio.AbstractEventLoop:
    """Cached by process, since a fork does not copy the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"s3-upload-{number}", daemon=True).start()
    return loop
