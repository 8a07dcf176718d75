"""The table that lines up with a hook's rows: where each came from, and its document's kept columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from distcap.read.hooks import StoredHook
from distcap.read.origins import read_origins, typed

_EXACT_IN_FLOAT = 2**53


def frame_of(hook: StoredHook, skip_special: bool) -> pd.DataFrame:
    origins = read_origins(hook.split, hook.name, skip_special)
    docs = origins.docs
    by_doc = {
        "file": pd.Series([doc.file for doc in docs]).array,
        "byte": _integers(np.array([doc.byte for doc in docs], np.int64)),
        "row": _integers(np.array([doc.row for doc in docs], np.int64)),
    }
    for name in dict.fromkeys(name for doc in docs for name in doc.columns):
        by_doc[name] = _cells([doc.columns.get(name) for doc in docs], name)
    by_row = {
        "sequence": origins.sequences,
        "position": _integers(origins.positions),
        "token": _integers(origins.tokens),
    }
    return pd.DataFrame(by_row | {name: cells.take(origins.doc_of_row) for name, cells in by_doc.items()})


def _integers(numbers: Any) -> Any:
    """Those that are missing are -1 here, and NA in the table."""
    missing = numbers < 0
    return pd.arrays.IntegerArray(numbers, missing) if missing.any() else numbers


def _cells(values: Sequence[Any], name: str) -> Any:
    """As `column` types them, but a column of numbers may have empty cells."""
    filled = [not (value is None or (isinstance(value, str) and not value.strip())) for value in values]
    if all(filled):
        return typed(values, name)
    numbers = typed([value for value, is_filled in zip(values, filled, strict=True) if is_filled], name)
    if not len(numbers) or numbers.dtype.kind not in "if":
        return np.fromiter(values, object, len(values))
    is_too_long = numbers.dtype.kind == "i" and np.abs(numbers).max() > _EXACT_IN_FLOAT
    cells = np.full(len(values), np.nan, object if is_too_long else np.float64)
    cells[np.array(filled)] = numbers
    return cells
