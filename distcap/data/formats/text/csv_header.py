"""Finds the delimiter and the header of a CSV or TSV file, which may have a title above it."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distcap.data.formats.columns import USUAL_NAMES, plain_name
from distcap.data.formats.reader import warn_once
from distcap.errors import DistcapError

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_LATEST_HEADER = 30
_ROWS_COMPARED = 100


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int
    """The last line that it takes, from 1."""
    is_spaced: bool = False
    """A space follows each delimiter, and belongs to no cell."""
    has_a_title: bool = False


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    line: int
    filled: int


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
    tables = {
        delimiter: _rows(lines, delimiter, skip=bool(hint)) for delimiter in given or usual + _DELIMITERS
    }
    # Under a wrong delimiter, each line of a quoted cell looks like a row, and may spell a column's name.
    quoted = {
        line
        for row in itertools.chain(*tables.values())
        if len(row.cells) > 1
        for line in range(row.first_line + 1, row.line)
    }
    candidates = [
        (fit, header)
        for delimiter, rows in tables.items()
        for fit, header in _candidates(rows, delimiter, named)
        if header.line not in quoted
    ]
    if not candidates:
        return Header(usual, [], len(lines))
    fit, header = max(candidates, key=lambda candidate: candidate[0])
    rivals = [other.delimiter for other_fit, other in candidates if other_fit == fit and len(other.names) > 1]
    if len(rivals) > 1:
        raise DistcapError(
            f"{where}: its cells could be separated by {' or by '.join(map(repr, rivals))}. "
            "Say which in data.delimiter."
        )
    if not (named or fit.has_the_name) and any(map(_is_a_value, header.names)):
        raise DistcapError(
            f"{where}, line {header.line}: this looks like a document, not a header. Add a header row, "
            "or name the column in data.column if it is one."
        )
    if header.has_a_title:
        warn_once(f"{where}: line {header.line} is taken as the header, and what stands above it as a title.")
    return header


def _is_a_value(cell: str) -> bool:
    """Prose or a number, which a column's name seldom is."""
    return len(cell.split()) > 4 or cell.endswith((".", "!")) or bool(_NUMBER.fullmatch(cell))


def _rows(lines: Sequence[str], delimiter: str, skip: bool) -> list[_Row]:
    reader = csv.reader((line.replace("\r", " ") + "\n" for line in lines), delimiter=delimiter)
    rows: list[_Row] = []
    first_line = 1
    for cells in reader:
        filled = sum(bool(cell.strip()) for cell in cells)
        if filled and reader.line_num > skip:
            rows.append(_Row(cells, first_line, reader.line_num, filled))
        if len(rows) == _ROWS_COMPARED:
            break
        first_line = reader.line_num + 1
    return rows


def _candidates(rows: list[_Row], delimiter: str, named: Sequence[str]) -> Iterator[tuple[_Fit, Header]]:
    names = {plain_name(name) for name in named or USUAL_NAMES}
    widths = collections.Counter(len(row.cells) for row in rows)
    fullest = max((row.filled for row in rows), default=0)
    for above, (cells, first_line, line, filled) in zip([None, *rows], rows[:_LATEST_HEADER], strict=False):
        # In the middle of a table, `text` is just a value.
        is_in_a_table = (
            above and above.line == first_line - 1 and len(above.cells) == len(cells) and above.filled > 1
        )
        is_usual = widths[len(cells)] == max(widths.values())
        bare = [cell.strip().strip('"') for cell in cells]
        fit = _Fit(
            has_the_name=bool(named or not is_in_a_table) and not names.isdisjoint(map(plain_name, bare)),
            has_the_usual_several=is_usual and len(cells) > 1,
            has_the_usual_width=is_usual,
            is_full=filled >= min(2, fullest),
            earliness=-line,
        )
        is_spaced = all(cell.startswith(" ") for cell in cells[1:])
        yield fit, Header(delimiter, bare, line, is_spaced and len(cells) > 1, has_a_title=above is not None)
