"""A progress bar for the commands that go through an output once. Only a terminal shows it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distcap.format.output.reader import OnProgress


@contextlib.contextmanager
def meter(description: str) -> Iterator["OnProgress"]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
