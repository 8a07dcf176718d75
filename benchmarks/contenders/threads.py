"""distcap, with the CPU time of its threads."""

import threading

import psutil

from benchmarks.contenders import ours


def _cpu_seconds():
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def capture(**settings):
    """With the amount in MB, `main` and `busiest` (of the other threads) are in CPU-seconds a GB."""
    timed = ours.capture(**settings)

    def run(folder, amount):
        before, latest, done = _cpu_seconds(), {}, threading.Event()

        def sample():  # A thread's time is gone once it ends.
            while not done.wait(0.1):
                latest.update(_cpu_seconds())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            result = timed(folder, amount)
        finally:
            done.set()
            sampler.join()
        gigabytes = result["amount"] / 1000
        spent = {thread: (seconds - before.get(thread, 0)) / gigabytes for thread, seconds in latest.items()}
        return result | {"main": spent.pop(threading.get_native_id()), "busiest": max(spent.values())}

    return run
