"""Overlaps a rank's three stages: reading, the forward pass on the main thread, and writing."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

from distcap.format.plan.job_plan import Plan
from distcap.format.shard.sample import Sample
from distcap.runtime.channel import POLL_SECONDS, Channel
from distcap.runtime.feed import Feed, ShardWork
from distcap.runtime.progress import Progress
from distcap.runtime.signals import StopSignal
from distcap.runtime.writing import Batch, Writing
from distcap.storage.background import in_background
from distcap.storage.folder import Folder

Capture = Callable[[Sequence[Sample]], Iterator[Batch]]

_SAMPLE_BYTES = 1024  # What Python spends on a sample beside its arrays.
_READ_AHEAD_BYTES = 256 * 1024
_WRITE_BEHIND_BYTES = 256 * 2**20
# After a signal a rank has 5 s, of which discarding and the last log take a part.
_SECONDS_TO_PUBLISH_ON_A_SIGNAL = 3.0
_SECONDS_TO_DISCARD = 0.7
_SECONDS_TO_PUBLISH_ON_AN_ERROR = 60.0


class _Halted(Exception):
    """Another stage has ended the run."""


def _held_bytes(samples: Sequence[Sample]) -> int:
    return sum(sample.input.nbytes + _SAMPLE_BYTES for sample in samples)


class Stages:
    def __init__(self, folder: Folder, plan: Plan, feed: Feed, progress: Progress, stop: StopSignal) -> None:
        self._feed, self._progress, self._stop = feed, progress, stop
        self._shards: Channel[ShardWork] = Channel(_READ_AHEAD_BYTES)
        self._batches: Channel[tuple[ShardWork, Batch]] = Channel(_WRITE_BEHIND_BYTES)
        self._writing = Writing(folder, plan, progress, self._spawn)
        self._write_tasks: list[Future[None]] = []
        self._errors: list[BaseException] = []
        self._halted = self._abandoned = False

    def run(self, load: Callable[[Sequence[Sample]], Capture]) -> None:
        """`load` is called with the first shard's samples, so a rank that has none loads no model."""
        self._progress.turn_to("waiting_for_data")
        try:
            self._watched(self._read)
            self._spawn(lambda: self._writing.write(self._batches.take_all(self._check_abandoned)))
            with self._stop.deferred():
                self._forward(load)
                self._batches.close()
                self._progress.turn_to("waiting_for_writer")
                while not self._writer_is_done(POLL_SECONDS):
                    self._check()
                self._check()
        except BaseException:
            with self._stop.deferred():
                self._wind_down()
            raise
        finally:
            self._progress.capture_ended = time.monotonic()

    def _forward(self, load: Callable[[Sequence[Sample]], Capture]) -> None:
        progress, capture = self._progress, None
        for work in self._shards.take_all(self._check):
            if capture is None:
                progress.turn_to("start_up")
                with self._stop.deferred(False):
                    capture = load(work.samples)
                progress.capture_began = time.monotonic()
            progress.turn_to("forward")
            left = len(work.samples)
            for batch in capture(work.samples):
                progress.turn_to("waiting_for_writer")
                left -= len(batch.indices)
                size = batch.nbytes + _held_bytes([work.samples[index] for index in batch.indices])
                self._batches.put((work, batch), size, self._check)
                self._check()
                progress.turn_to("forward")
            assert left == 0, "a shard's batches must cover its samples"
            progress.turn_to("waiting_for_data")

    def _read(self) -> None:
        for work in self._feed.shards(self._check_halted):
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
        while not self._writer_is_done(POLL_SECONDS) and time.monotonic() < deadline:
            if self._stop.received:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_PUBLISH_ON_A_SIGNAL)

    def _check(self) -> None:
        self._stop.check()
        if self._errors:
            raise self._errors[0]

    def _check_halted(self) -> None:
        if self._halted:
            raise _Halted

    def _check_abandoned(self) -> None:
        if self._abandoned:
            raise _Halted
