"""Gives a kept column its type: numbers where every cell is one, also as the text of a CSV."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A leading zero marks a code, such as 007, and not a number.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]{0,17})(\.[0-9]*)?|(\.[0-9]+))([eE][+-]?[0-9]{1,3})?")
_log = logging.getLogger(__name__)


def typed(values: Sequence[Any], name: str = "") -> NDArray[Any]:
    """Numbers if every value is one; else the values as they are."""
    by_text: dict[str, float] = {}
    numbers = []
    for value in values:
        if not isinstance(value, str):
            number = value if _is_number(value) else None
        elif (number := by_text.get(value)) is None and (match := _NUMBER.fullmatch(value.strip())):
            number = by_text[value] = float(value) if match.lastindex else int(value)
        if number is None:
            return np.fromiter(values, object, len(values))
        numbers.append(number)
    column = np.array(numbers)
    _warn_of_merged_labels(list(by_text), np.array(list(by_text.values()), column.dtype), name)
    return column


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)


def _warn_of_merged_labels(texts: Sequence[str], numbers: NDArray[Any], name: str) -> None:
    order = np.argsort(numbers, kind="stable")
    for at in np.flatnonzero(numbers[order[1:]] == numbers[order[:-1]]):
        one, other = (texts[index].strip() for index in order[at : at + 2])
        if one != other:
            _log.warning(
                "column %r holds both %r and %r, which become the one number %s. If they are different "
                "labels, take the text from acts.locate(row).columns.",
                *(name, one, other, numbers[order[at]]),
            )
            return
