"""A progress bar in plain text, which a notebook shows without widgets."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from distcap.runtime.progress import Progress, progress_line

_WIDTH = 16
_REDRAW_SECONDS = 0.5


@contextmanager
def progress_bar(progress: Progress) -> Iterator[None]:
    """In a terminal or a notebook, once a call has lasted long enough to need one."""
    done = threading.Event()
    thread = threading.Thread(target=_draw, args=(progress, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _draw(progress: Progress, done: threading.Event) -> None:
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        return
    line, ended = "", False
    while not ended:
        ended = done.wait(_REDRAW_SECONDS)
        if line or (progress.capture_began and not ended):
            filled = _WIDTH * progress.done // max(progress.expected_tokens, progress.done, 1)
            line = f"[{'#' * filled:-<{_WIDTH}}] {progress_line(progress)}".ljust(len(line))
            print(f"\r{line}", end="\n" if ended else "", file=sys.stderr, flush=True)
