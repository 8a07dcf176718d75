"""Turns SIGTERM, SIGUSR1 and Ctrl-C into an orderly stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from distcap.errors import Stopped

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopSignal:
    """Raises Stopped in the main thread: at once, or inside `deferred` at the next `check`."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._deferred = False

    def check(self) -> None:
        if self.received:
            raise Stopped(f"stopped by {self.received}")

    @contextmanager
    def deferred(self, defer: bool = True) -> Iterator[None]:
        """For code that takes locks which other threads need, where an exception could leave one held."""
        before, self._deferred = self._deferred, defer
        try:
            if not defer:
                self.check()
            yield
        finally:
            self._deferred = before

    def handle(self, number: int, frame: FrameType | None) -> None:
        # SLURM and the launcher may each send one, and the second must not cut the stop short.
        if self.received is None:
            self.received = signal.Signals(number).name
            if not self._deferred:
                self.check()


@contextmanager
def stop_on_signals(*, exiting: bool = False) -> Iterator[StopSignal]:
    """With `exiting`, a stop is followed by the process's exit, and later signals may not change its code."""
    stop = StopSignal()
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, stop.handle) for number in _SIGNALS if in_main_thread}
    try:
        yield stop
    except BaseException as error:
        if exiting and stop.received:
            previous.clear()
        if not isinstance(error, Stopped):
            stop.check()  # A library may have wrapped the exception that the handler raised inside it.
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
