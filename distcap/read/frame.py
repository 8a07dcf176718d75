"""The table that lines up with a hook's rows: where each came from, and its document's kept columns."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from distcap.format.plan.geometry import Geometry
from distcap.read.cells import typed
from distcap.read.hooks import StoredHook
from distcap.read.origins import RowOrigins, read_origins

_EXACT_IN_FLOAT = 2**53


def frame_of(hook: StoredHook, skip_special: bool) -> pd.DataFrame:
    origins = read_origins(hook.split, hook.name, skip_special)
    fields = origins.docs.fields
    by_row = {
        "sequence": origins.sequences,
        "position": _integers(origins.positions),
        "token": _integers(origins.tokens),
    }
    if geometry := hook.record.geometry:
        by_row |= _places(geometry, origins)
    by_doc: dict[str, Any] = {
        name: pd.Series(fields[name]).array for name in ("file", "path") if name in fields
    }
    by_doc |= {name: _integers(np.array(fields[name], np.int64)) for name in ("byte", "row")}
    by_doc |= {name: _cells(values, name) for name, values in origins.docs.columns.items()}
    return pd.DataFrame(by_row | {name: cells.take(origins.doc_of_row) for name, cells in by_doc.items()})


def _places(geometry: Geometry, origins: RowOrigins) -> dict[str, Any]:
    """As `locate` gives them, for all rows at once."""
    positions, docs = origins.positions, origins.doc_of_row
    if geometry.grid is not None:
        patches = positions - geometry.special
        rows, columns = np.where(patches < 0, -1, np.divmod(patches, geometry.grid[1]))
        return {"patch_row": _integers(rows), "patch_column": _integers(columns)}
    if "seconds" not in (fields := origins.docs.fields):
        return {}
    time = np.array(fields["start_seconds"], np.float64)[docs]
    if (frames := geometry.frames) is not None:
        time += np.maximum(positions, 0) * frames.stride / frames.rate
        time[positions >= np.array([geometry.unpadded(seconds) for seconds in fields["seconds"]])[docs]] = (
            np.nan
        )
    return {"time": time}


def _integers(numbers: Any) -> Any:
    """Those that are missing are -1 here, and NA in the table."""
    missing = numbers < 0
    return pd.arrays.IntegerArray(numbers, missing) if missing.any() else numbers


def _cells(values: Sequence[Any], name: str) -> Any:
    """As `column` types them, but a column of numbers may have empty cells."""
    if (whole := typed(values, name)).dtype != object:
        return whole
    filled = [value.strip() != "" if type(value) is str else value is not None for value in values]
    if all(filled):
        return whole
    numbers = typed(list(compress(values, filled)), name)
    if not len(numbers) or numbers.dtype.kind not in "if":
        return whole
    is_too_long = numbers.dtype.kind == "i" and np.abs(numbers).max() > _EXACT_IN_FLOAT
    cells = np.full(len(values), np.nan, object if is_too_long else np.float64)
    cells[np.array(filled)] = numbers
    return cells
