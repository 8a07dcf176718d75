"""A model that sleeps over each shard, so that ranks have known speeds whatever the machine's load."""

import itertools
import os
import signal
import time

from distcap.runtime import rank


def sleep_over_each_shard(seconds, tally, dies_in=None):
    """Adds the time to `tally` as each shard begins. SIGKILL comes in shard number `dies_in`."""
    load, numbers = rank.load_engine, itertools.count()

    def begin():
        with tally.open("a") as file:
            file.write(f"{time.time()}\n")
        if next(numbers) == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(seconds)

    def load_sleeping(*arguments):
        engine = load(*arguments)
        if sweep := getattr(engine, "sweep", None):
            engine.sweep = lambda shards, advanced: sweep([begin() or each for each in shards], advanced)
        else:
            capture = engine.capture
            engine.capture = lambda samples: begin() or capture(samples)
        return engine

    tally.touch()
    rank.load_engine = load_sleeping


def beginnings(tally):
    return [float(line) for line in tally.read_text().split()]
