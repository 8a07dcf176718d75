"""Finds columns by name, and turns their values into text and plain JSON."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from distcap.data.formats.reader import Fields, ReadOptions
from distcap.errors import DistcapError, suggestion
from distcap.job.quantities import first_few

MISSING: Any = object()

USUAL_NAMES = ("text", "messages", "conversations", "conversation", "content", "input_ids", "tokens", "ids")
_SHOWN_COLUMNS = 20


def plain_name(name: str) -> str:
    """Headers match whatever their case, and whether words are joined by spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def matching(name: str, names: Iterable[str]) -> str | None:
    names = list(names)
    if name in names:
        return name
    return next((other for other in names if plain_name(other) == plain_name(name)), None)


def _root(name: str, names: Iterable[str]) -> str | None:
    """The column that holds `name`, which may be a path into it, as in `meta.language`."""
    names = list(names)
    return matching(name, names) or matching(name.partition(".")[0], names)


def value_of(fields: Fields, name: str) -> Any:
    value = fields.get(name, MISSING)
    if value is not MISSING or (root := _root(name, fields)) is None:
        return value
    if plain_name(root) == plain_name(name) or fields[root] is None:
        return fields[root]
    return value_of(fields[root], name.partition(".")[2]) if isinstance(fields[root], dict) else MISSING


def listed_columns(names: Iterable[str]) -> str:
    return first_few([repr(name[:60]) for name in names], _SHOWN_COLUMNS)


def no_such_column(name: str, names: Iterable[str], options: ReadOptions, location: str) -> DistcapError:
    names, data = list(names), options.data
    key = "data.keep" if name in data.keep else "data.where" if name in data.where else "data.column"
    key = "tokens.chat" if name in options.needed and options.from_chat_keys else key
    return DistcapError(
        f"{key}: {location} has no column {name!r}.{suggestion(name, names)} "
        f"Its columns are {listed_columns(names)}."
    )


def wanted_columns(names: list[str], options: ReadOptions, location: str) -> list[str]:
    """Those of a table's columns that the job reads; all of them until the plan has chosen."""
    chosen = []
    for name in options.wanted:
        root = _root(name, names)
        if root is None:
            raise no_such_column(name, names, options, location)
        if names.count(root) > 1:
            raise DistcapError(f"{location} has two columns named {root!r}. Rename one.")
        chosen.append(root)
    return list(dict.fromkeys(chosen if options.needed else names))


def as_text(value: Any) -> str:
    """A value as a CSV would spell it."""
    if isinstance(value, str):
        return value
    if spelling := getattr(value, "spelling", None):
        return str(spelling)
    value = None if value is MISSING else as_json(value)
    return value if isinstance(value, str) else json.dumps(value)


def as_json(value: Any) -> Any:
    """A value that any JSON parser reads: NaN becomes null, and dates and bytes become text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {as_text(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
