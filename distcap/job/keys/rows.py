"""The values of `positions` and `pool`, wherever a job has them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Annotated, Literal, get_args

from pydantic import PlainSerializer, PlainValidator

from distcap.errors import suggestion

Name = Literal["all", "content", "last", "mean", "assistant", "first", "user", "response", "prompt"]
Pool = Literal["mean", "max", "last"]

_INTEGER = r"[-+]?[0-9]{1,9}"
_SLICE = re.compile(rf"({_INTEGER})?:({_INTEGER})?(?::({_INTEGER})?)?")


@dataclass(frozen=True)
class Match:
    match: str

    def __str__(self) -> str:
        return f"{{match: {self.match}}}"


@dataclass(frozen=True)
class Span:
    span: tuple[str, str]

    def __str__(self) -> str:
        return f"{{span: [{self.span[0]}, {self.span[1]}]}}"


def parse_slice(text: str) -> slice | None:
    found = _SLICE.fullmatch(text)
    return found and slice(*(None if part is None else int(part) for part in found.groups()))


def _slice_text(bounds: slice) -> str:
    parts = (bounds.start, bounds.stop, bounds.step)[: 2 if bounds.step is None else 3]
    return ":".join("" if part is None else str(part) for part in parts)


def _from_columns(given: Mapping[object, object]) -> Match | Span:
    match dict(given):
        case {"match": str(column), **rest} if column and not rest:
            return Match(str(column))
        case {"span": [str(start), str(end)], **rest} if start and end and not rest:
            return Span((str(start), str(end)))
    raise ValueError("expected {match: COLUMN} or {span: [START, END]}, with the names of columns")


def _positions(given: object) -> object:
    if isinstance(given, Match | Span):
        return given
    if isinstance(given, Mapping):
        return _from_columns(given)
    text = _slice_text(given) if isinstance(given, slice) else str(given)
    if isinstance(given, str | slice | Integral):
        if text in get_args(Name):
            return text
        if re.fullmatch(_INTEGER, text):
            return int(text)
        if bounds := parse_slice(text.replace(" ", "")):
            if bounds.step is not None and bounds.step < 1:
                raise ValueError(f"{text!r} needs a step of 1 or more: rows are stored in the tokens' order")
            if not range(10**10)[bounds] and not range(abs(bounds.stop or 1))[bounds]:
                raise ValueError(f"{text!r} holds no token, however long the sequence. Change its bounds")
            return _slice_text(bounds)
    raise ValueError(
        f"{given!r} is not allowed.{suggestion(text, get_args(Name))} It should be one of "
        f"{', '.join(get_args(Name))}; an index or a slice, such as -2 or '-5:'; {{match: COLUMN}}; or "
        "{span: [START, END]}"
    )


Positions = Annotated[
    Name | int | str | Match | Span,
    PlainValidator(_positions),
    PlainSerializer(lambda value: asdict(value) if isinstance(value, Match | Span) else value),
]
"""A string that is no name is a slice."""


def require_one_pool(positions: Positions | None, pool: Pool | None) -> None:
    if positions == "mean" and pool not in (None, "mean"):
        raise ValueError(f"positions: mean is a pool already. For pool: {pool}, set positions to content")
