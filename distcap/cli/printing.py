"""Prints to the terminal. Text from users and datasets is never read as markup or as control codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

_rank = ""
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters other than line breaks spelt out, as in `\\x1b`."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    _print(text, sys.stdout)


def set_rank_prefix(rank: str) -> None:
    """Name the rank in what follows on standard error, where several ranks' lines mingle."""
    global _rank
    _rank = rank


def warn(text: str, label: str = "") -> None:
    _print(f"{label}{_rank}{text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    # One write a line, so that ranks' lines are not cut into each other.
    encoding = stream.encoding or "utf-8"
    stream.write(f"{printable(text)}\n".encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def say_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Plain columns that survive a pipe or a log. Columns of whole numbers are set flush right."""
    body = list(rows)
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in body]
    lines = [list(header), *cells] if header else cells
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [bool(body) and all(isinstance(row[i], int) for row in body) for i in range(len(widths))]
    for line in lines:
        padded = (
            c.rjust(w) if right else c.ljust(w) for c, w, right in zip(line, widths, numeric, strict=True)
        )
        say("  ".join(padded).rstrip())
