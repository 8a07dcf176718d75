"""A rank's sign of life while its claims last long, as they do over loading a model or over a sweep."""

import re
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress

from distcap.errors import DistcapError
from distcap.storage.folder import STAGING, Folder


def _path(rank: bytes) -> str:
    return f"{STAGING}/{rank.decode()}.heartbeat.part"


def read_heartbeat(folder: Folder, rank: bytes | None) -> bytes | None:
    """It means nothing but by changing, so no clocks are compared."""
    if rank is None or not re.fullmatch(rb"[0-9a-f]{32}", rank):
        return None
    return folder.read_if_present(_path(rank))


def beat(
    folder: Folder, rank: bytes, seconds: float, is_due: Callable[[], bool], done: threading.Event
) -> None:
    """Until `done`. One file serves all of a rank's claims, and a beat that is lost costs only time."""
    written = False
    while not done.wait(seconds):
        if is_due():
            written = True
            with suppress(DistcapError):
                folder.replace(_path(rank), uuid.uuid4().hex.encode())
    if written:
        with suppress(DistcapError):
            folder.remove(_path(rank))
