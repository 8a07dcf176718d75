"""A sequence on its way from a lane, through the model, into a shard."""

import gzip
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from distcap.format.row_selection import Runs

Cursor = Mapping[str, Any]
"""Where a lane stands, as plain JSON values. Only the lane's reader looks inside."""


class DocSpan(TypedDict):
    """Where part of a sequence came from. docs/format.md defines the fields."""

    file: str
    byte: int
    row: int
    offset: int
    start: int
    end: int
    columns: dict[str, Any]
    source: NotRequired[str]
    path: NotRequired[str]
    width: NotRequired[int]
    height: NotRequired[int]
    start_seconds: NotRequired[float]
    seconds: NotRequired[float]


Finish = Literal["eos", "stop", "length"]


class Response(TypedDict):
    """What the model wrote after a prompt. docs/generation.md defines the fields."""

    start: int
    text: str
    finish: Finish


class SampleJson(TypedDict):
    docs: list[DocSpan]
    gzip_ratio: NotRequired[float]
    marks: NotRequired[dict[str, Runs]]
    response: NotRequired[Response]


class Media(NamedTuple):
    """What every rank knows of an image or a clip, although only one decodes it."""

    tokens: int
    identity: NDArray[np.uint8]
    """A digest of the file and of the part taken."""
    source_bytes: int
    begins_a_document: bool
    is_remote: bool
    decode: "Callable[[Sample], Sample | None] | None"
    """Gives the sample with the model's input, or None for one that is skipped. None once that is done."""


@dataclass(frozen=True, slots=True)
class Sample:
    ordinal: int
    """Its number in its split and lane. A sequence dropped for having no position leaves a gap."""
    input: NDArray[Any]
    """int32 `[n]` tokens, or an array as its file stored it."""
    json: SampleJson
    special: NDArray[np.bool_] | None = None
    """`[n]`: which tokens are special. None where the input is not tokens."""
    positions: NDArray[np.int32] | None = None
    """Those of the job's own selection. None for all tokens, and for a pool."""
    cursor: Cursor = field(default_factory=dict)
    """A lane opened here yields the sample after this one first."""
    probe_positions: NDArray[np.int32] | None = None
    """For the trial's probes, which are made up: the positions that every sparse selection takes."""
    media: Media | None = None
    """Of an image or a clip. Its input is the processor's output, or until it is decoded the bytes held."""
    key: str = ""
    """With `generation`: its name in a shard, which decides its draws."""

    @property
    def prompt(self) -> NDArray[Any]:
        """The input without any response."""
        return self.input[: self.json["response"]["start"]] if "response" in self.json else self.input

    @property
    def tokens(self) -> NDArray[np.int32] | None:
        return None if self.special is None or self.media else self.input

    @property
    def identity(self) -> NDArray[Any]:
        """What a lane gives alike on every machine, unlike a processor's output or a response."""
        return self.media.identity if self.media else self.prompt

    @property
    def length(self) -> int:
        """The work that it takes: its tokens, or an array's longest axis."""
        return self.media.tokens if self.media else max(self.input.shape, default=1)

    def origin(self, position: int = 0) -> str:
        return origin_among(self.json["docs"], self.ordinal, position)


def gzip_ratio(tokens: NDArray[np.int32]) -> float:
    raw = tokens.astype(">i4").tobytes()
    return len(gzip.compress(raw, compresslevel=9, mtime=0)) / len(raw)


def origin_among(docs: Sequence[DocSpan], ordinal: int, position: int) -> str:
    """For messages: the document that holds a position, or the nearest one before it."""
    if not docs:
        return f"sequence {ordinal}"
    doc = next((doc for doc in reversed(docs) if doc["start"] <= position), docs[0])
    if "seconds" in doc and doc["start_seconds"]:
        return f"{doc.get('path', doc['file'])}, from {doc['start_seconds']:g} s"
    if "seconds" in doc or "width" in doc:
        return doc.get("path") or f"{doc['file']}, row {doc['row']}".removesuffix(", row 0")
    piece = f" after byte {doc['byte']}" if doc["byte"] else ""
    return f"{doc['file']}, row {doc['row']}{piece}"
