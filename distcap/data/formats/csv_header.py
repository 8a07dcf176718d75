"""Finds the delimiter and the header of a CSV or TSV file, which may have a title above it."""

import collections
import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distcap.data.columns import USUAL_NAMES, plain_name
from distcap.errors import DistcapError

_DELIMITERS = ",;\t|"
_LATEST_HEADER = 30
_ROWS_COMPARED = 100


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int
    """The last line that it takes, from 1."""


class _Fit(NamedTuple):
    """How much a row looks like the header. Earlier fields weigh more."""

    has_the_name: bool
    """Such a row is the header even above malformed rows, which are then reported."""
    has_the_usual_several: bool
    has_the_usual_width: bool
    is_full: bool
    """A spreadsheet pads a title with empty cells."""
    earliness: int


def find_header(
    lines: Sequence[str], usual: str, given: str | None, named: Sequence[str], where: str
) -> Header:
    """`usual` is the delimiter that the extension suggests, and `named` the columns that the job names."""
    hint = re.fullmatch(r'"?sep=(.)"?', lines[0], re.I) if lines else None  # Excel's way to say it.
    given = given or (hint[1] if hint else None)
    names = {plain_name(name) for name in named or USUAL_NAMES}
    best = {}
    for delimiter in given or dict.fromkeys(usual + _DELIMITERS):
        if fits := list(_fits(_rows(lines, delimiter, skip=bool(hint)), delimiter, names)):
            best[delimiter] = max(fits, key=lambda pair: pair[0])
    if not best:
        return Header(usual, [], len(lines))
    fit, header = max(best.values(), key=lambda pair: pair[0])
    rivals = [delimiter for delimiter, (other, _) in best.items() if other == fit]
    if len(header.names) > 1 and len(rivals) > 1:
        raise DistcapError(
            f"{where}: its cells could be separated by {' or by '.join(map(repr, rivals))}. "
            "Say which in data.delimiter."
        )
    if not (named or fit.has_the_name) and any(map(_is_prose, header.names)):
        raise DistcapError(
            f"{where}, line {header.line}: this looks like a document, not a header. Add a header row, "
            "or name the column in data.column if it is one."
        )
    return header


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > 4 or cell.endswith((".", "!"))


def _rows(lines: Sequence[str], delimiter: str, skip: bool) -> list[tuple[int, list[str]]]:
    reader = csv.reader((line.replace("\r", " ") + "\n" for line in lines), delimiter=delimiter)
    rows = []
    for cells in reader:
        if any(cell.strip() for cell in cells) and reader.line_num > skip:
            rows.append((reader.line_num, cells))
        if len(rows) == _ROWS_COMPARED:
            break
    return rows


def _fits(
    rows: list[tuple[int, list[str]]], delimiter: str, names: set[str]
) -> Iterator[tuple[_Fit, Header]]:
    widths = collections.Counter(len(cells) for _, cells in reversed(rows))
    fullest = max((_filled(cells) for _, cells in rows), default=0)
    for line, cells in rows[:_LATEST_HEADER]:
        is_usual = widths[len(cells)] == max(widths.values())
        fit = _Fit(
            has_the_name=any(plain_name(cell) in names for cell in cells),
            has_the_usual_several=is_usual and len(cells) > 1,
            has_the_usual_width=is_usual,
            is_full=_filled(cells) >= min(2, fullest),
            earliness=-line,
        )
        yield fit, Header(delimiter, [cell.strip() for cell in cells], line)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
