"""A progress bar in plain text, which a notebook shows without widgets."""

import sys
import threading
from contextlib import AbstractContextManager

from distcap.runtime.progress import Progress, progress_line, shown_by

_WIDTH = 16
_REDRAW_SECONDS = 0.5


def progress_bar(progress: Progress) -> AbstractContextManager[None]:
    """In a terminal or a notebook, once a call has lasted long enough to need one."""
    return shown_by(_draw, progress)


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
