"""What the path of a file in the Hub's cache says about it."""

import re
from os import PathLike


def commit_of(cached: str | PathLike[str]) -> str | None:
    """The cache keeps each file under snapshots/COMMIT/, so this needs no request."""
    found = re.match(r".*[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]", str(cached))
    return found[1] if found else None
