"""What each launch of a rank leaves in logs/: how it was started, and where its time went."""

import logging
import time
from typing import Annotated, Literal

from pydantic import Field

from distcap.format.names import LOGS
from distcap.format.records import DamageError, Natural, VersionedRecord, read_record
from distcap.storage.background import map_ahead
from distcap.storage.folder import Folder

SILENCE_SECONDS = 180  # Three missed saves of a rank's record.
_RECENT_LAUNCHES = 4096

_log = logging.getLogger(__name__)

Outcome = Literal["running", "done", "stopped", "failed"]


class RankRecord(VersionedRecord):
    share: Natural
    shares: Natural
    task: Natural
    tasks: Annotated[Natural, Field(ge=1)]
    arguments: list[str]
    """The job file and overrides that it was given. Empty when it was started from Python."""
    started: float
    """Seconds since 1970, like `updated`."""
    updated: float
    outcome: Outcome
    shards: Natural
    tokens: Natural
    """Of the shards that it published, like `bytes`."""
    bytes: Natural
    padding: Natural
    seconds: dict[str, float]
    """`start_up`, `waiting_for_data`, `forward` and `waiting_for_writer`: together, its whole time."""
    versions: dict[str, str] = Field(default_factory=dict)
    """Of distcap and the libraries that decide the rows' last bits."""
    device: str | None = None
    """None until a model is loaded, like `attention`."""
    attention: str | None = None
    """Ours, "tiled" or "variable-length", or else the model's own back end."""
    optimisations: list[str] = Field(default_factory=list)
    """Those that passed the trial. Some stand in for that back end."""

    @property
    def running(self) -> bool:
        """As far as can be told: a rank that was killed seems to run until its silence is long enough."""
        return self.outcome == "running" and time.time() - self.updated < SILENCE_SECONDS


def read_rank_records(folder: Folder) -> list[RankRecord]:
    """The latest ones, oldest first. Their names begin with their starting times."""
    names = sorted(name for name in folder.names(LOGS) if name.endswith(".json"))

    def read(name: str) -> RankRecord | None:
        path = f"{LOGS}/{name}"
        try:
            return read_record(RankRecord, folder, path)
        except DamageError:
            _log.warning("%s is no rank's record, and is left out", folder.where(path))
            return None

    return list(filter(None, map_ahead(read, names[-_RECENT_LAUNCHES:], folder.requests_at_once)))
