"""What a rank has done so far, and where its time went. Other threads read it to show or record it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from distcap.job.quantities import format_duration, format_size

_ACTIVITIES = ("start_up", "waiting_for_data", "forward", "waiting_for_writer")


@dataclass
class Progress:
    expected_tokens: int = 0
    """An estimate of what this launch has to do."""
    tokens: int = 0
    """Written, like `bytes`, though perhaps into a shard that is not yet published."""
    swept: float = 0
    """The tokens' worth of work done in sweeps, whose rows are written only as each ends."""
    bytes: int = 0
    padding: int = 0
    published: list[tuple[int, int]] = field(default_factory=list)
    """Each shard's tokens and bytes."""
    planned: list[int] = field(default_factory=list)
    """The same shards' tokens as the lanes gave them. Responses can turn out shorter."""
    capture_began: float | None = None
    capture_ended: float | None = None
    _seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_ACTIVITIES, 0.0))
    _activity: tuple[str, float] = field(default_factory=lambda: ("start_up", time.monotonic()))

    def turn_to(self, activity: str) -> None:
        """From now on, the main thread's time counts towards this."""
        (previous, since), now = self._activity, time.monotonic()
        self._seconds[previous] += now - since
        self._activity = activity, now

    @property
    def seconds(self) -> dict[str, float]:
        activity, since = self._activity
        return self._seconds | {activity: self._seconds[activity] + time.monotonic() - since}

    @property
    def capture_seconds(self) -> float:
        return (self.capture_ended or time.monotonic()) - self.capture_began if self.capture_began else 0.0

    @property
    def done(self) -> int:
        """In tokens. Work on a sweep that never ended counts only while the rank runs."""
        return self.tokens if self.capture_ended else max(self.tokens, int(self.swept))

    @property
    def rate(self) -> float:
        """Tokens a second."""
        return self.done / self.capture_seconds if self.done else 0.0


def progress_line(progress: Progress) -> str:
    tokens, expected = progress.done, max(progress.expected_tokens, progress.done)
    left = f", {format_duration((expected - tokens) / progress.rate)} left" if progress.rate else ""
    rate = f"{progress.rate:,.0f} a second"
    return f"{tokens:,} of {expected:,} tokens, {rate}, {format_size(progress.bytes)}{left}"


@contextmanager
def shown_by(show: Callable[[Progress, threading.Event], None], progress: Progress) -> Iterator[None]:
    """`show` runs in a thread meanwhile, and is to return once its event is set."""
    done = threading.Event()
    thread = threading.Thread(target=show, args=(progress, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
