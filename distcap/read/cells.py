"""Gives a kept column its type: numbers where every cell is one, also as the text of a CSV."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A leading zero marks a code, such as 007, and not a number.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]{0,17}+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]{1,3})?")
_log = logging.getLogger(__name__)


def typed(values: Sequence[Any], name: str = "") -> NDArray[Any]:
    """Numbers if every value is one; else the values as they are."""
    kinds = set(map(type, values))
    if not kinds <= {str, int, float, bool}:
        return _as_objects(values)
    if int in kinds and not all(abs(value) < 2**63 for value in values if type(value) is int):
        return _as_objects(values)
    if str not in kinds:
        return np.array(values)
    texts = list(dict.fromkeys(values if kinds == {str} else (v for v in values if type(v) is str)))
    trimmed = list(map(str.strip, texts))
    if not all(map(_NUMBER.fullmatch, trimmed)):
        return _as_objects(values)
    parsed = list(map(float if re.search("[.eE]", "".join(trimmed)) else int, trimmed))
    by_text = {} if len(texts) == len(values) else dict(zip(texts, parsed, strict=True))
    column = np.array(list(map(by_text.get, values, values)) if by_text else parsed)
    _warn_of_merged_labels(trimmed, np.array(parsed, column.dtype), name)
    return column


def _as_objects(values: Sequence[Any]) -> NDArray[np.object_]:
    """One axis, also where the values are lists."""
    return np.fromiter(values, object, len(values))


def _warn_of_merged_labels(texts: Sequence[str], numbers: NDArray[Any], name: str) -> None:
    order = np.argsort(numbers, kind="stable")
    for at in np.flatnonzero(numbers[order[1:]] == numbers[order[:-1]]):
        one, other = (texts[index] for index in order[at : at + 2])
        if one != other:
            _log.warning(
                "column %r holds both %r and %r, which become the one number %s. If they are different "
                "labels, take the text from acts.locate(row).columns.",
                *(name, one, other, numbers[order[at]]),
            )
            return
