"""Finds columns by name, makes those of templates, and turns their values into text and plain JSON."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from distcap.data.formats.reader import Fields, Malformed, ReadOptions
from distcap.errors import DistcapError, suggestion
from distcap.job.keys.data import TEMPLATE_PART
from distcap.job.quantities import first_few

MISSING: Any = object()

USUAL_NAMES = ("text", "messages", "conversations", "conversation", "content", "input_ids", "tokens", "ids")
_SHOWN_COLUMNS = 20
_DEEPEST = 100  # Well within what JSON parsers take.


def plain_name(name: str) -> str:
    """Headers match whatever their case, and whether words are joined by spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def matching(name: str, names: Iterable[str]) -> str | None:
    names = list(names)
    if name in names:
        return name
    return next((other for other in names if plain_name(other) == plain_name(name)), None)


def column_holding(name: str, names: Iterable[str]) -> str | None:
    """The column that holds `name`, which may be a path into it, as in `meta.language`."""
    names = list(names)
    return matching(name, names) or matching(name.partition(".")[0], names)


def value_of(fields: Fields, name: str) -> Any:
    value = fields.get(name, MISSING)
    if value is not MISSING or (root := column_holding(name, fields)) is None:
        return value
    if plain_name(root) == plain_name(name) or fields[root] is None:
        return fields[root]
    return value_of(fields[root], name.partition(".")[2]) if isinstance(fields[root], dict) else MISSING


def without_columns(fields: Fields, names: Iterable[str]) -> Fields:
    rest = dict(fields)
    for name in names:
        if (root := column_holding(name, rest)) is None:
            continue
        if plain_name(root) == plain_name(name):
            del rest[root]
        elif isinstance(rest[root], dict):
            rest[root] = without_columns(rest[root], [name.partition(".")[2]])
    return rest


def template_inputs(template: str) -> list[str]:
    return [name for name in TEMPLATE_PART.findall(template) if name]


def source_columns(names: Iterable[str], templates: Mapping[str, str]) -> list[str]:
    """The names, with each template's column replaced by those that it is made of."""
    columns = list(names)
    for made, template in reversed(list(templates.items())):
        parts = (template_inputs(template) if matching(name, [made]) else [name] for name in columns)
        columns = list(dict.fromkeys(name for part in parts for name in part))
    return columns


def add_templates(fields: Fields, templates: Mapping[str, str]) -> None:
    """In order, so that a template may use earlier ones, and may replace a column that it reads."""
    for name, template in templates.items():
        text = _filled(template, fields)
        fields.pop(matching(name, fields) or name, None)
        fields[name] = text


def _filled(template: str, fields: Fields) -> Any:
    """Missing or null where one of its columns is."""
    values = {name: value_of(fields, name) for name in template_inputs(template)}
    if any(value is MISSING for value in values.values()):
        return MISSING
    if any(value is None or (isinstance(value, float) and math.isnan(value)) for value in values.values()):
        return None
    return TEMPLATE_PART.sub(lambda part: _spelt(part[1], values) if part[1] else part[0][0], template)


def _spelt(name: str, values: Fields) -> str:
    check_depth(name, value := values[name])
    return json.dumps(as_json(value), ensure_ascii=False) if _is_nested(value) else as_text(value)


def check_depth(name: str, value: Any) -> None:
    level = [value]
    for _ in range(_DEEPEST + 1):
        inner = [item.values() if isinstance(item, dict) else item for item in level if _is_nested(item)]
        if not inner:
            return
        level = [item for items in inner for item in items]
    raise Malformed(f"the column {name[:60]!r} is nested more than {_DEEPEST} deep")


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def listed_columns(names: Iterable[str]) -> str:
    return first_few([repr(name[:60]) for name in names], _SHOWN_COLUMNS)


def no_such_column(name: str, names: Iterable[str], options: ReadOptions, location: str) -> DistcapError:
    names, data = list(names), options.data
    key = "data.keep" if name in data.keep else "data.where" if name in data.where else "data.column"
    key = "tokens.chat" if name in options.needed and options.from_chat_keys else key
    key = "capture.positions" if name in options.marking else key
    key = "data.templates" if name in source_columns(data.templates, data.templates) else key
    return DistcapError(
        f"{key}: {location} has no column {name!r}.{suggestion(name, names)} "
        f"Its columns are {listed_columns(names)}."
    )


def holds_the_document(column: str, options: ReadOptions) -> bool:
    """Any column may, until the plan has chosen."""
    return not options.needed or any(
        column_holding(name, [column]) for name in (*options.needed, *options.optional)
    )


def wanted_columns(names: list[str], options: ReadOptions, location: str) -> list[str]:
    """Those of a table's columns that the job reads; all of them until the plan has chosen."""
    data = options.data
    chosen = [root for name in options.optional if (root := column_holding(name, names))]
    required = [
        *options.needed,
        *options.marking,
        *source_columns((*data.labels, *data.templates), data.templates),
    ]
    for name in required + (list(filter(None, names)) if data.keeps_all else []):
        root = column_holding(name, names)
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
    try:
        value = None if value is MISSING else as_json(value)
        return value if isinstance(value, str) else json.dumps(value)
    except RecursionError:
        return "(nested too deeply)"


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
