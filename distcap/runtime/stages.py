"""Overlaps a rank's three stages: the feed, the engine on the main thread, and writing to the sink."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Generic, TypeVar

from distcap.format.shard.sample import Sample
from distcap.runtime.engine import Engine, NoRows, PendingRows, SweepingEngine
from distcap.runtime.feed import ShardWork
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal
from distcap.runtime.sink import Sink
from distcap.runtime.sweeps import SWEEP_TOKENS, Pace, sweeps
from distcap.runtime.writing import Writing
from distcap.storage.background import in_background

T = TypeVar("T")

WorkSource = Callable[[Callable[[], None]], Iterator[ShardWork]]
"""Yields the shards to write. It often calls its argument, which raises when the rank has to stop."""
LoadEngine = Callable[[Sequence[Sample]], Engine]

_POLL_SECONDS = 0.05
_SAMPLE_BYTES = 1024  # What Python spends on a sample beside its arrays.
_READ_AHEAD_BYTES = 256 * 1024
_WRITE_BEHIND_BYTES = 256 * 2**20
_SWEEP_AHEAD_BYTES = 12 * SWEEP_TOKENS  # A token's id, and its part of a sample of 128.
_SECONDS_TO_FILL_A_SWEEP = 10.0  # The source may be waiting for the very shards that the sweep holds.
# After a signal a rank has 5 s, of which discarding and the last log take a part.
_SECONDS_TO_PUBLISH_ON_A_SIGNAL = 3.0
_SECONDS_TO_DISCARD = 0.7
_SECONDS_TO_PUBLISH_ON_AN_ERROR = 60.0


class Channel(Generic[T]):
    """A queue that is bounded in bytes and can be closed, unlike queue.Queue.

    Whoever waits calls its `check` now and then, which raises if it should wait no longer.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._items: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: T, size: int, check: Callable[[], None]) -> None:
        with self._changed:
            # One item is always admitted, since a single sequence can be larger than the limit.
            while self._items and self._bytes + size > self.limit:
                check()
                self._changed.wait(_POLL_SECONDS)
            self._items.append((item, size))
            self._bytes += size
            self._changed.notify_all()

    def close(self) -> None:
        """No more will come. What is queued can still be taken."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wait(self, seconds: float, check: Callable[[], None]) -> bool:
        """Whether an item or the end has come in that time."""
        deadline = time.monotonic() + seconds
        with self._changed:
            check()
            while not self._items and not self._closed:
                if time.monotonic() > deadline:
                    return False
                self._changed.wait(_POLL_SECONDS)
                check()
        return True

    def wait_until_empty(self, check: Callable[[], None]) -> None:
        with self._changed:
            while self._items:
                check()
                self._changed.wait(_POLL_SECONDS)

    def take_all(self, check: Callable[[], None]) -> Iterator[T]:
        while self.wait(math.inf, check):
            with self._changed:
                if not self._items:
                    return
                item, size = self._items.popleft()
                self._bytes -= size
                self._changed.notify_all()
            yield item
            del item


class _Halted(Exception):
    """Another stage has ended the run."""


class _SweepHalted(BaseException):
    """Likewise, through the engine, which would take an Exception for the model's failure."""


def _held_bytes(samples: Sequence[Sample]) -> int:
    return sum(sample.input.nbytes + _SAMPLE_BYTES for sample in samples)


class Stages:
    def __init__(
        self,
        source: WorkSource,
        load: LoadEngine,
        sink: Sink,
        progress: Progress,
        stop: StopSignal,
        admit: Callable[[ShardWork], bool] | None = None,
    ) -> None:
        """`load` is called with the first shard's samples, so a rank that has none loads no model.

        `admit` may turn a shard away. It is asked late: once the engine has taken the one before.
        """
        self._admit = admit
        self._source, self._load, self._progress, self._stop = source, load, progress, stop
        self._shards: Channel[ShardWork] = Channel(_READ_AHEAD_BYTES)
        self._batches: Channel[tuple[ShardWork, PendingRows]] = Channel(_WRITE_BEHIND_BYTES)
        self._writing = Writing(sink, progress, self._spawn)
        self._write_tasks: list[Future[None]] = []
        self._errors: list[BaseException] = []
        self._halted = self._abandoned = False

    def run(self) -> None:
        self._progress.turn_to("waiting_for_data")
        self._progress.capture_ended = None
        try:
            self._watched(self._read)
            self._spawn(lambda: self._writing.write(self._batches.take_all(self._check_abandoned)))
            with self._stop.deferred():
                self._forward()
                self._batches.close()
                self._progress.turn_to("waiting_for_writer")
                while not self._writer_is_done(_POLL_SECONDS):
                    self._check()
                self._check()
        except BaseException:
            with self._stop.deferred():
                self._wind_down()
            raise
        finally:
            self._progress.capture_ended = time.monotonic()

    def _forward(self) -> None:
        shards = self._shards.take_all(self._check)
        if (first := next(shards, None)) is None:
            return
        self._progress.turn_to("start_up")
        with self._stop.deferred(False):
            engine = self._load(first.samples)
        self._progress.capture_began = self._progress.capture_began or time.monotonic()
        shards = itertools.chain(iter([first]), shards)
        del first
        if not isinstance(engine, SweepingEngine):
            for work in shards:
                self._hand_on([work], engine.capture(work.samples))
            return
        self._shards.limit = _SWEEP_AHEAD_BYTES
        pace = Pace(self._progress)
        for sweep in sweeps(self._with_pauses(shards), engine.fraction):
            self._hand_on(sweep, self._swept(engine, sweep, pace))

    def _hand_on(self, shards: Sequence[ShardWork], batches: Iterator[PendingRows]) -> None:
        self._progress.turn_to("forward")
        for work in shards:
            left = len(work.samples)
            while left:
                batch = next(batches, None)
                assert batch is not None, "a shard's batches must cover its samples"
                self._progress.turn_to("waiting_for_writer")
                left -= len(batch.indices)
                size = batch.nbytes + _held_bytes([work.samples[index] for index in batch.indices])
                self._batches.put((work, batch), size, self._check)
                self._check()
                self._progress.turn_to("forward")
        assert next(batches, None) is None, "a shard's batches must cover each sample once"
        self._progress.turn_to("waiting_for_data")

    def _with_pauses(self, shards: Iterator[ShardWork]) -> Iterator[ShardWork | None]:
        for work in shards:
            yield work
            if not self._shards.wait(_SECONDS_TO_FILL_A_SWEEP, self._check):
                yield None

    def _swept(
        self, engine: SweepingEngine, shards: Sequence[ShardWork], pace: Pace
    ) -> Iterator[PendingRows]:
        """The queue takes all that a sweep gives at once, so that it is written beside the next sweep."""
        burst = 0
        pace.begin(shards)

        def advanced(tokens: float) -> None:
            nonlocal burst
            burst = 0
            self._progress.swept += tokens
            self._check_in_sweep()
            while pace.is_ahead:
                self._progress.turn_to("waiting_for_writer")
                time.sleep(_POLL_SECONDS)
                self._check_in_sweep()
                self._progress.turn_to("forward")

        with suppress(_SweepHalted):
            for batch in engine.sweep([work.samples for work in shards], advanced):
                burst += batch.nbytes
                self._batches.limit = _WRITE_BEHIND_BYTES + burst
                yield batch
        self._check()

    def _read(self) -> None:
        for work in self._source(self._check_halted):
            if self._admit is not None:
                self._shards.wait_until_empty(self._check_halted)
                self._check_halted()
                if not self._admit(work):
                    continue
            work = work.decoded(self._check_halted)
            # If none decoded, the shard is stored empty, since the later ones keep their numbers.
            if not work.samples:
                self._writing.write([(work, NoRows([], []))])
                continue
            self._shards.put(work, _held_bytes(work.samples), self._check_halted)
        self._shards.close()

    def _watched(self, stage: Callable[[], None]) -> Future[None]:
        def run() -> None:
            try:
                stage()
            except _Halted:
                pass
            except BaseException as error:
                self._errors.append(error)

        return in_background(run)

    def _spawn(self, task: Callable[[], None]) -> Future[None]:
        self._write_tasks.append(future := self._watched(task))
        return future

    def _writer_is_done(self, timeout: float) -> bool:
        tasks = self._write_tasks.copy()
        # A task that has just ended may have started another.
        return not wait(tasks, timeout).not_done and len(tasks) == len(self._write_tasks)

    def _wind_down(self) -> None:
        self._halted = True
        self._batches.close()
        self._progress.turn_to("waiting_for_writer")
        self._wait_for_writer(_SECONDS_TO_PUBLISH_ON_AN_ERROR)
        self._abandoned = True
        self._writing.abandon()
        self._wait_for_writer(_SECONDS_TO_DISCARD)

    def _wait_for_writer(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._writer_is_done(_POLL_SECONDS) and time.monotonic() < deadline:
            if self._stop.received:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_PUBLISH_ON_A_SIGNAL)

    def _check(self) -> None:
        self._stop.check()
        if self._errors:
            raise self._errors[0]

    def _check_in_sweep(self) -> None:
        self._stop.check()
        if self._errors:
            raise _SweepHalted

    def _check_halted(self) -> None:
        if self._halted:
            raise _Halted

    def _check_abandoned(self) -> None:
        if self._abandoned:
            raise _Halted
