"""What can be told of the Hub's names and cached files without a request."""

import os
import re
from os import PathLike


def may_be_a_path(name: str) -> bool:
    """Of a name that was not found: logging in cannot help, as a private repository is OWNER/NAME."""
    return not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or os.path.isdir(os.path.dirname(name))


def commit_of(cached: str | PathLike[str]) -> str | None:
    """The cache keeps each file under snapshots/COMMIT/, so this needs no request."""
    found = re.match(r".*[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]", str(cached))
    return found[1] if found else None
