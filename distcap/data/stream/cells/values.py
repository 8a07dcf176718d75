"""Reads a record's value as text, numbers or a mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.data.formats.columns import as_text
from distcap.data.formats.reader import Malformed
from distcap.data.stream.cells.saved_lists import ids_from_text, parsed, spells_ids


def as_mask(value: Any) -> NDArray[np.bool_] | None:
    try:
        if isinstance(value, str):
            value = ids_from_text(value, unwrap=True) if spells_ids(value) else parsed(value)
        return as_numbers(value).astype(bool)
    except Malformed:
        return None


def has_no_number_type(value: Any) -> bool:
    """JSON has no type for its numbers; models take float32."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def as_numbers(value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Malformed("its lists differ in length, so they form no array") from None
    if array.dtype.kind not in "biufc":
        raise Malformed("the column holds something other than numbers")
    return array


def scalar_text(value: Any) -> str:
    if isinstance(value, list | dict | np.ndarray):
        raise Malformed(f"the column holds {'an object' if isinstance(value, dict) else 'a list'}, not text")
    try:
        return value.decode() if isinstance(value, bytes) else as_text(value)
    except UnicodeDecodeError:
        raise Malformed("the column holds bytes that are not UTF-8 text") from None


def is_among(value: Any, texts: frozenset[str]) -> bool:
    text = as_text(value)
    if text.lower() in ("true", "false"):
        return text.lower() in map(str.lower, texts)
    return text in texts
