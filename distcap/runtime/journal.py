"""Keeps a rank's log and timings in the output, where they outlive its node."""

import logging
import os
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from distcap.errors import DistcapError, Stopped
from distcap.format.names import LOGS
from distcap.format.output.rank_record import Outcome, RankRecord
from distcap.job.secrets import redacted
from distcap.runtime.identity import Identity
from distcap.runtime.progress import Progress
from distcap.runtime.versions import installed_versions
from distcap.storage.background import in_background
from distcap.storage.folder import Folder

_SAVE_EVERY_SECONDS = 60
_SECONDS_TO_SAVE = {"stopped": 0.7, "failed": 5.0, "done": 30.0}
_MOST_LINES = 5000


class Journal(logging.Handler):
    """Collects warnings and notes. Object storage cannot append, so it rewrites its files."""

    def __init__(self, identity: Identity, arguments: Sequence[str], progress: Progress) -> None:
        super().__init__(logging.WARNING)
        self._identity, self._progress = identity, progress
        self._arguments = [redacted(argument) for argument in arguments]
        self._started = time.time()
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._outcome: Outcome = "running"
        self._ended = threading.Event()
        self.setup: dict[str, Any] = {}
        """The engine's, once there is one."""
        self.note(
            f"share {identity.share} of {identity.shares} on {socket.gethostname()}, process {os.getpid()}"
        )

    @cached_property
    def _versions(self) -> dict[str, str]:
        return installed_versions()

    def note(self, text: str) -> None:
        self._lines.append(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {redacted(text)}\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.note(f"warning: {record.getMessage()}")
        # Python prints a warning only while nothing handles it, and this handler should not silence that.
        if logging.lastResort and logging.getLogger("distcap").handlers + logging.root.handlers == [self]:
            logging.lastResort.handle(record)

    @contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger("distcap").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("distcap").removeHandler(self)

    @contextmanager
    def saved_in(self, folder: Folder) -> Iterator[None]:
        saving = in_background(lambda: self._keep_saving(folder))
        try:
            yield
            self._outcome = "done"
        except BaseException as error:
            self._outcome = "stopped" if isinstance(error, Stopped) else "failed"
            self.note(str(error) if isinstance(error, DistcapError | Stopped) else traceback.format_exc())
            raise
        finally:
            self._ended.set()
            wait([saving], _SECONDS_TO_SAVE[self._outcome])

    def _keep_saving(self, folder: Folder) -> None:
        while True:
            last = self._ended.is_set()
            try:
                self._save(folder)
            except (DistcapError, OSError) as error:
                # The work goes on without its log. If the storage is gone, the next shard will say so.
                self.note(f"could not save this log: {error}")
            if last:
                return
            self._ended.wait(_SAVE_EVERY_SECONDS)

    def _save(self, folder: Folder) -> None:
        identity, progress = self._identity, self._progress
        published = progress.published.copy()
        record = RankRecord(
            share=identity.share,
            shares=identity.shares,
            task=identity.task,
            tasks=identity.tasks,
            arguments=self._arguments,
            started=self._started,
            updated=time.time(),
            outcome=self._outcome,
            shards=len(published),
            tokens=sum(tokens for tokens, _ in published),
            bytes=sum(size for _, size in published),
            padding=progress.padding,
            versions=self._versions,
            **self.setup,
            seconds={activity: round(seconds, 3) for activity, seconds in progress.seconds.items()},
        )
        times = ", ".join(
            f"{name.replace('_', ' ')} {seconds:.1f} s" for name, seconds in record.seconds.items()
        )
        self.note(f"{record.outcome}: {record.shards} shards, {record.tokens} tokens; {times}")
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(self._started)) + f"{self._started % 1:.6f}"[1:]
        name = f"{LOGS}/{stamp}-share-{identity.share}-of-{identity.shares}"
        folder.replace(f"{name}.log", "".join(self._lines.copy()).encode(errors="backslashreplace"))
        folder.replace(f"{name}.json", record.to_bytes())
