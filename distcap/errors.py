"""The errors that users see, each with the exit code that it ends a command with."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DistcapError(Exception):
    """A job, an input or an output that distcap refuses. The message reads "KEY: PROBLEM. REMEDY"."""

    exit_code = 2
    after_key = ": "

    def __init__(self, problem: str = "", *, key: str = "", remedy: str = "") -> None:
        """`key` is the job key, flag or file at fault. With a `remedy`, `problem` has no full stop."""
        self.key, self.problem, self.remedy = key, problem, remedy
        message = f"{problem}. {remedy}" if remedy else problem
        super().__init__(f"{key}{self.after_key}{message}" if key else message)


class FailureError(DistcapError):
    """The job is valid, but something around it broke: storage, the network or a stored file."""

    exit_code = 1


class Stopped(KeyboardInterrupt):
    """A signal asked this rank to stop. No `except Exception` in a library may swallow that."""

    exit_code = 75


@contextmanager
def reported_under(key: str) -> Iterator[None]:
    """For a check that several job keys use: its errors name this one."""
    try:
        yield
    except DistcapError as error:
        raise type(error)(error.problem, key=key, remedy=error.remedy) from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty when none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
