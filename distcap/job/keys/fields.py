"""The building blocks of the job's sections."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from distcap.errors import suggestion
from distcap.job.quantities import parse_count, parse_size
from distcap.job.yaml_text import typed

_LARGEST = 2**62


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(suggestion(key, known).lstrip() or f"The keys here are {', '.join(known)}.")
        self.key = key


class Section(BaseModel):
    """A group of keys. The line under each key is its entry in docs/job-file.md.

    A default never changes: the fingerprint leaves out keys that are at theirs.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), list(cls.model_fields))
        # A key left empty means its default.
        return {key: value for key, value in given.items() if value is not None}


def listed(value: object) -> Sequence[object]:
    """Let one item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _auto_or_count(value: object) -> object:
    if value == "auto":
        return value
    count = parse_count(value)
    if not 0 < count < _LARGEST:
        raise ValueError(f"{value!r} is out of range. Write auto, or a count of 1 or more")
    return count


Count = Annotated[int, Field(ge=0, lt=_LARGEST), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1, lt=_LARGEST), BeforeValidator(parse_count)]
Size = Annotated[int, Field(ge=1, lt=_LARGEST), BeforeValidator(parse_size)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Options = Annotated[dict[str, Any], BeforeValidator(typed)]
AUTO_OR_COUNT = BeforeValidator(_auto_or_count)
