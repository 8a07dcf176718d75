"""Decodes samples of images or sound on several threads, and keeps their order."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait

from distcap.format.shard.sample import Sample
from distcap.storage.background import in_background

_MOST_THREADS = 16
_POLL_SECONDS = 0.05


def decoded(samples: Sequence[Sample], check: Callable[[], None] = lambda: None) -> list[Sample]:
    """Without those that `data.on_bad_row=skip` drops. `check` raises when the work has to stop."""
    pending = [sample.media for sample in samples if sample.media and sample.media.decode]
    if not pending:
        return list(samples)
    results: list[Sample | None] = list(samples)
    errors: dict[int, BaseException] = {}
    places = itertools.count()

    def work() -> None:
        while not errors and (place := next(places)) < len(samples):
            try:
                if (media := samples[place].media) and media.decode:
                    results[place] = media.decode(samples[place])
            except BaseException as error:
                errors[place] = error

    # Pillow, libsndfile and NumPy let go of the GIL. A remote file is mostly waited for.
    threads = _MOST_THREADS if pending[0].is_remote else min(_MOST_THREADS, max(2, _cores()))
    workers = [in_background(work) for _ in range(min(threads, len(pending)))]
    try:
        while wait(workers, _POLL_SECONDS).not_done:
            check()
    except BaseException as error:
        errors[-1] = error  # Ends the workers.
        raise
    if errors:
        raise errors[min(errors)]
    return [sample for sample in results if sample is not None]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
