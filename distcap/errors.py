"""The errors that users see, each with the exit code that it ends a command with."""

import difflib
from collections.abc import Iterable


class DistcapError(Exception):
    """A job, an input or an output that distcap refuses. The message says what, where and what to do."""

    exit_code = 2


class FailureError(DistcapError):
    """The job is sound, but something around it broke: storage, the network or a stored file."""

    exit_code = 1


class Stopped(KeyboardInterrupt):
    """A signal asked this rank to stop. No `except Exception` in a library may swallow that."""

    exit_code = 75


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty when none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
