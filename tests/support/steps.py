"""Watches a rank's storage from outside the product, to kill or hold the rank at a chosen step."""

import itertools
import os
import re
import signal
import threading
from functools import partial

from distcap.runtime import journal, rank, stages
from distcap.runtime.take_over import claims
from distcap.storage.local import LocalFolder
from distcap.storage.s3 import folder as s3
from tests.support.waiting import wait_until

LEAST_PART_BYTES = 5 * 2**20

# In the order in which a job first gets to them. Lanes end early, since reading runs ahead.
_FILES = {
    "plan": r"job\.json",
    "lane end": r".*\.end\.json",
    "tar": r"shards/.*",
    "shard statistics": r"receipts/\w+-\d+/.*\.safetensors",
    "receipt": r"receipts/\w+-\d+/.*\.json",
    "lane statistics": r"receipts/lanes/.*\.safetensors",
    "summary": r".*\.summary\.json",
    "statistics": r"stats\.npz",
    "manifest": r"manifest\.json",
}
STEPS = [
    *("plan sync", "plan publish", "lane end sync", "lane end publish", "tar write", "tar sync"),
    *("shard statistics sync", "shard statistics publish", "receipt sync", "receipt publish", "tar publish"),
    *(f"{file} {action}" for file in list(_FILES)[-4:] for action in ("sync", "publish")),
]


def use_small_parts():
    s3._PART_BYTES = LEAST_PART_BYTES


def allow_for_a_busy_machine(publishing=60.0):
    """A stopping rank gives its storage seconds, and no test should depend on how many are needed."""
    stages._SECONDS_TO_PUBLISH_ON_A_SIGNAL = publishing
    stages._SECONDS_TO_DISCARD = claims._SECONDS_TO_WITHDRAW = 3.0
    journal._SECONDS_TO_SAVE["stopped"] = 60.0
    use_small_parts()


def _after_each_step(react):
    def watched(method, step):
        def call(*arguments):
            result = method(*arguments)
            react(step)
            return result

        return call

    def watching(stage):
        def call(folder, path, expected_bytes):
            staged = stage(folder, path, expected_bytes)
            file = next((name for name, pattern in _FILES.items() if re.fullmatch(pattern, path)), "log")
            for action in ("write", "sync", "publish"):
                setattr(staged, action, watched(getattr(staged, action), f"{file} {action}"))
            return staged

        return call

    use_small_parts()
    for kind in (LocalFolder, s3.S3Folder):
        kind.stage = watching(kind.stage)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in(seconds):
    timer = threading.Timer(seconds, _die)
    timer.daemon = True
    timer.start()


def die_after(step, occurrence=1, delay=0.0):
    """SIGKILL, at once or a little later. With `step` None, steps of every kind are counted."""
    seen = itertools.count(1)

    def react(passed):
        if step in (None, passed) and next(seen) == occurrence:
            die_in(delay) if delay else _die()

    _after_each_step(react)


def hold_the_model(shards, marker):
    """After that many shards and one batch, makes `marker`, and computes until `marker`.sent exists."""
    load, started = rank.load_engine, itertools.count()

    def held(capture, samples):
        batches = capture(samples)
        if next(started) == shards:
            yield next(batches)
            marker.touch()
            wait_until(marker.with_suffix(".sent").exists)
        yield from batches

    def load_held(*arguments):
        engine = load(*arguments)
        engine.capture = partial(held, engine.capture)
        return engine

    rank.load_engine = load_held
    allow_for_a_busy_machine()
