"""Claims tell other ranks which shards are being computed. A wrong or lost claim costs only time."""

import logging
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from statistics import median_low
from typing import NamedTuple

from distcap.errors import DistcapError
from distcap.format.names import LaneId, ShardId
from distcap.runtime.take_over.heartbeat import beat, read_heartbeat
from distcap.storage.background import in_background
from distcap.storage.folder import STAGING, Folder

_log = logging.getLogger(__name__)

# Named like staged files, which readers ignore, and which the merge and `verify --repair` clear.
_NAME = re.compile(r"\w+-\d+-(\d{6,12})\.claim-(\d)\.part")
_LAST_ATTEMPT = 9
_PATIENCE = 1.5  # Times what this rank takes from a claim to a published shard.
_LEAST_SECONDS = 1.0
_UNMEASURED_SECONDS = 15.0
_BEAT_SECONDS = 5.0
_HUNG_SECONDS = 3600.0  # A rank that has had a claim for so long stops its heartbeat.
_SECONDS_TO_WITHDRAW = 0.4  # Of the 5 s that a rank has after a signal.


class _Claim(NamedTuple):
    attempt: int
    since: float
    """When this process made it or first saw it, by its own timer. No two machines' clocks are compared."""
    heartbeat: bytes | None = None
    """Its rank's, as last read."""


def _path(shard: ShardId, attempt: int) -> str:
    return f"{STAGING}/{shard}.claim-{attempt}.part"


class ShardClaims:
    """One rank's claims, and those of others that it has seen."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._id = folder, uuid.uuid4().hex.encode()
        self._own: dict[ShardId, _Claim] = {}
        self._seen: dict[ShardId, _Claim] = {}
        self._durations: deque[float] = deque(maxlen=5)
        self._warned = False

    @property
    def patience(self) -> float:
        """The seconds for which a first claim is respected. Each further attempt gets twice as long."""
        if not self._durations:
            return _UNMEASURED_SECONDS
        return max(_LEAST_SECONDS, _PATIENCE * median_low(self._durations.copy()))

    def refresh(self, lane: LaneId) -> None:
        found: dict[ShardId, int] = {}
        for name in sorted(self._folder.entries(STAGING, f"{lane}-")):
            if match := _NAME.fullmatch(name):
                found[ShardId(lane, int(match[1]))] = int(match[2])
        self._seen = {
            shard: claim
            for shard, claim in self._seen.items()
            if shard.lane != lane or found.get(shard) == claim.attempt
        }
        for shard, attempt in found.items():
            self._seen.setdefault(shard, _Claim(attempt, time.monotonic()))

    def is_held(self, shard: ShardId) -> bool:
        """Whether another rank was seen to claim it, too recently to be taken for dead or slow."""
        if (claim := self._seen.get(shard)) is None:
            return False
        if time.monotonic() - claim.since < self.patience * 2**claim.attempt:
            return True
        # A rank that has written nothing cannot tell what is slow, so it overrules only the dead.
        return not self._durations and self._is_alive(shard, claim)

    def _is_alive(self, shard: ShardId, claim: _Claim) -> bool:
        """If so, the claim counts as new."""
        heartbeat = read_heartbeat(self._folder, self._folder.read_if_present(_path(shard, claim.attempt)))
        if heartbeat in (None, claim.heartbeat):
            return False
        self._seen[shard] = _Claim(claim.attempt, time.monotonic(), heartbeat)
        return True

    def is_withdrawn(self, shard: ShardId) -> bool:
        """Whether a claim that was seen has gone, as when its rank has been stopped."""
        return not self._folder.exists(_path(shard, self._seen[shard].attempt))

    def take(self, shard: ShardId) -> bool:
        """Whether this rank should compute the shard. If so, it now has the claim."""
        if self.is_held(shard) or self._folder.exists(shard.path):
            return False
        attempt = self._seen[shard].attempt + 1 if shard in self._seen else 0
        if attempt <= _LAST_ATTEMPT and not self._folder.create(_path(shard, attempt), self._id):
            self._seen[shard] = _Claim(attempt, time.monotonic())
            return False
        self._own[shard] = _Claim(attempt, time.monotonic())
        return True

    def published(self, shard: ShardId) -> None:
        """Claims go as their shards appear, so there are only ever a few to list."""
        if claim := self._own.pop(shard, None):
            self._durations.append(time.monotonic() - claim.since)
            self._remove(shard, claim)

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """At the end it gives up the unfinished ones, so that other ranks and a rerun can start on them."""
        done = threading.Event()
        beating = in_background(partial(beat, self._folder, self._id, _BEAT_SECONDS, self._is_beat_due, done))
        try:
            yield
        finally:
            done.set()
            own, self._own = self._own.copy(), {}
            removals = [in_background(partial(self._remove, *each)) for each in own.items()]
            wait([beating, *removals], _SECONDS_TO_WITHDRAW)

    def _is_beat_due(self) -> bool:
        oldest = max((time.monotonic() - claim.since for claim in self._own.copy().values()), default=0)
        return _BEAT_SECONDS <= oldest < _HUNG_SECONDS

    def _remove(self, shard: ShardId, claim: _Claim) -> None:
        try:
            for attempt in range(claim.attempt + 1):
                self._folder.remove(_path(shard, attempt))
        except DistcapError as error:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "claims stay in %s, where they do no harm: %s", self._folder.where(STAGING), error
                )
