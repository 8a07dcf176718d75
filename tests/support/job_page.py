"""Writes the tables of docs/job-file.md from the schema: `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from distcap import Job
from distcap.job.keys.data import PartKeys, SourceKeys

PAGE = Path(__file__).parents[2] / "docs/job-file.md"
MARK = "<!-- `make docs` writes all that follows from the schema. -->"


def _leaves(annotation):
    if get_origin(annotation) is Literal or not get_args(annotation):
        return [annotation]
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)]


def _section_in(field):
    return next(
        (
            leaf
            for leaf in _leaves(field.annotation)
            if isinstance(leaf, type) and issubclass(leaf, BaseModel)
        ),
        None,
    )


def sections(model=Job, path=""):
    """Each section's path, and its fields."""
    # A part of a mixture has the keys of `data`, which are listed once.
    shared = SourceKeys.model_fields if model is PartKeys else {}
    fields = {name: field for name, field in model.model_fields.items() if name not in shared}
    yield path, fields
    for name, field in fields.items():
        if inner := _section_in(field):
            yield from sections(
                inner, f"{path}.{name}".lstrip(".") + "[]" * (get_origin(field.annotation) is list)
            )


def choices(field):
    return [
        value for leaf in _leaves(field.annotation) if get_origin(leaf) is Literal for value in get_args(leaf)
    ]


def default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if isinstance(value, BaseModel) or value in (None, [], {}) else json.dumps(value)


def _row(name, field):
    text = " ".join(field.description.split())
    if len(values := choices(field)) > 1 and not all(f"`{value}`" in text for value in values):
        text += f" One of {', '.join(f'`{value}`' for value in values)}."
    shown = default(field)
    if shown not in ("", "required"):
        value = json.loads(shown)
        shown = (
            f"`{value:_}`"
            if type(value) is int
            else f"`{value}`"
            if isinstance(value, str) and value.strip()
            else f"`{shown}`"
        )
    return f"| `{name}` | {shown} | {text} |"


def page():
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for path, fields in sections():
        lines += [
            "",
            f"## `{path}`" if path else "## The top level",
            "",
            "| key | default | meaning |",
            "| --- | --- | --- |",
        ]
        lines += [_row(name, field) for name, field in fields.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
