"""What each launch of a rank leaves in logs/: how it was started, and where its time went."""

from typing import Literal

from distcap.store.background import map_ahead
from distcap.store.folders.base import Folder
from distcap.store.names import LOGS
from distcap.store.records import Natural, Versioned, parse_record


class RankRecord(Versioned):
    share: Natural
    shares: Natural
    task: Natural
    tasks: Natural
    arguments: list[str]
    """The job file and overrides that it was given. Empty when it was started from Python."""
    started: float
    """Seconds since 1970, like `updated`."""
    updated: float
    outcome: Literal["running", "done", "stopped", "failed"]
    shards: Natural
    tokens: Natural
    """Of the shards that it published, like `bytes`."""
    bytes: Natural
    padding: Natural
    seconds: dict[str, float]
    """`start_up`, `waiting_for_data`, `forward` and `waiting_for_writer`: together, its whole time."""


def read_rank_records(folder: Folder, latest: int | None = None) -> list[RankRecord]:
    """Oldest first. Their names begin with their starting times."""
    names = sorted(name for name in folder.names(LOGS) if name.endswith(".json"))

    def read(name: str) -> RankRecord:
        return parse_record(RankRecord, folder.read(f"{LOGS}/{name}"), folder.where(f"{LOGS}/{name}"))

    return list(map_ahead(read, names[-latest:] if latest else names, folder.requests_at_once))
