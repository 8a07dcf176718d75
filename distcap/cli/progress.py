"""Shows a rank's progress: a bar on a terminal, and plain lines elsewhere."""

import sys
import threading
from contextlib import AbstractContextManager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from distcap.cli.printing import warn
from distcap.runtime.progress import Progress, progress_line, shown_by

_FIRST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0


def showing(progress: Progress, *, live: bool) -> AbstractContextManager[None]:
    """Without `live`, as when several ranks print to one terminal, there is no bar."""
    return shown_by(_draw_bar if live and sys.stderr.isatty() else _print_lines, progress)


def _print_lines(progress: Progress, done: threading.Event) -> None:
    # Often at first, when somebody is watching, and then seldom enough for a log of days.
    while not done.wait(min(max(_FIRST_PAUSE_SECONDS, progress.capture_seconds / 4), _LONGEST_PAUSE_SECONDS)):
        if progress.done:
            warn(progress_line(progress))


def _draw_bar(progress: Progress, done: threading.Event) -> None:
    def bar() -> Table:
        grid = Table.grid(padding=(0, 1))
        total = max(progress.expected_tokens, 1)
        grid.add_row(
            ProgressBar(total=total, completed=progress.done, width=16), Text(progress_line(progress))
        )
        return grid

    while not progress.capture_began:
        if done.wait(0.1):
            return
    with Live(get_renderable=bar, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False):
        done.wait()
