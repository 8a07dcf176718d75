"""Maps rows back to their tokens, documents and kept columns."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError, suggestion
from distcap.format.names import JSON_MEMBER, TOKENS_MEMBER
from distcap.format.output.reader import StoredSample
from distcap.format.plan.geometry import Geometry
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import DocSpan, SampleJson
from distcap.read.cells import typed
from distcap.read.joined import JoinedSplit
from distcap.read.rows import index_of
from distcap.read.split import IntArray, StoredSplit, starts_of
from distcap.storage.background import map_ahead

_PAST_ANY_POSITION = 2**31
_OWN_OBJECTS = (b'"docs":[{', b'"columns":{', b'"marks":{', b'"response":{')
_DEEPEST = 200
_FIELDS = ("file", "byte", "row", "path", "start_seconds", "seconds")


@dataclass(frozen=True)
class Origin:
    """Where a row came from."""

    sequence: int
    position: int | None
    """In the sequence. None for a pool over positions."""
    token: int | None
    before: list[int]
    after: list[int]
    """The tokens on either side of it."""
    doc: DocSpan | None
    columns: dict[str, Any]
    patch: tuple[int, int] | None = None
    """In an image: the row and column in the hook's grid."""
    time: float | None = None
    """In sound: the seconds from the file's start to the frame, or for a pool to the clip."""


def origin_of(
    split: StoredSplit, hook: str, sequence: int, sample: StoredSample, offset: int, context: int
) -> Origin:
    """Of the row at `offset` among its sequence's rows."""
    docs, tokens = sample.json["docs"], [] if sample.tokens is None else sample.tokens.tolist()
    pooled = split.is_pooled(hook)
    position = int(sample.positions_of(hook, offset + 1)[offset])
    doc = None if pooled and len(docs) > 1 else doc_at(docs, position)
    columns = doc["columns"] if doc else {}
    if pooled or not tokens:
        at = None if pooled else position
        return Origin(
            sequence, at, None, [], [], doc, columns, *place_of(split.hooks[hook].geometry, doc, at)
        )
    before, after = tokens[max(0, position - context) : position], tokens[position + 1 :][:context]
    return Origin(sequence, position, tokens[position], before, after, doc, columns)


def place_of(
    geometry: Geometry | None, doc: DocSpan | None, position: int | None
) -> tuple[tuple[int, int] | None, float | None]:
    """`Origin.patch` and `Origin.time`. A class token, a register and padding have neither."""
    if geometry is None or doc is None:
        return None, None
    if "seconds" not in doc:
        return None if position is None else geometry.place(position), None
    if position is not None and position >= geometry.unpadded(doc["seconds"]):
        return None, None
    return None, doc["start_seconds"] + (geometry.time(position or 0) or 0.0)


def doc_at(docs: Sequence[DocSpan], position: int) -> DocSpan | None:
    return docs[int(np.searchsorted(_ends(docs), position, side="right"))] if docs else None


def _ends(docs: Sequence[DocSpan]) -> list[int]:
    """A BOS or separator counts with the document that it opens, and a closing token with the last."""
    return [*(doc["end"] for doc in docs[:-1]), _PAST_ANY_POSITION]


@dataclass
class Documents:
    """Rows' documents, a list for each field and kept column. None stands for what one lacks."""

    count: int = 0
    fields: dict[str, list[Any]] = field(default_factory=lambda: {"file": [], "byte": [], "row": []})
    columns: dict[str, list[Any]] = field(default_factory=dict)
    differing: set[str] = field(default_factory=set)
    """The kept columns in which the documents of a pooled row differ."""

    @classmethod
    def of(cls, spans: Sequence[Mapping[str, Any]]) -> Self:
        present, kept = set[str]().union(*spans), [span["columns"] for span in spans]
        return cls(
            len(spans),
            {name: [span.get(name) for span in spans] for name in _FIELDS if name in present},
            {name: [own.get(name) for own in kept] for name in dict.fromkeys(chain.from_iterable(kept))},
            {name for span in spans for name in span.get("differing", ())},
        )

    def extend(self, other: Self) -> None:
        for ours, theirs in ((self.fields, other.fields), (self.columns, other.columns)):
            for name in ours | theirs:
                if name not in ours:
                    ours[name] = [None] * self.count
                ours[name] += theirs.get(name) or [None] * other.count
        self.differing |= other.differing
        self.count += other.count


class RowOrigins(NamedTuple):
    """The arrays have an entry for each row: -1 where it has no position or token."""

    sequences: IntArray
    positions: IntArray
    tokens: IntArray
    doc_of_row: IntArray
    docs: Documents


def read_origins(split: JoinedSplit, hook: str, skip_special: bool) -> RowOrigins:
    shards = [(part, entry) for part in split.parts for entry in part.entries]
    firsts = starts_of(entry.sequences for _, entry in shards)
    ahead = max(part.output.folder.requests_at_once for part in split.parts)
    docs = Documents()
    arrays = [np.empty((4, 0), np.int64)]
    found = map_ahead(lambda shard: _shard_origins(*shard, hook, skip_special), shards, ahead)
    for first, (own, own_docs) in zip(firsts, found, strict=False):
        arrays.append(own + np.array([[first], [0], [0], [docs.count]]))
        docs.extend(own_docs)
    sequences, positions, tokens, doc_of_row = np.concatenate(arrays, axis=1)
    return RowOrigins(sequences, positions, tokens, doc_of_row, docs)


def _shard_origins(
    split: StoredSplit, entry: ShardEntry, hook: str, skip_special: bool
) -> tuple[IntArray, Documents]:
    """The four arrays of `RowOrigins`, counted from the shard's start, and its documents."""
    output, pooled, listed = split.output, split.is_pooled(hook), split.positions_member(hook)
    receipt = output.receipt(entry)
    starts = index_of(output, receipt, [hook]).starts
    sequences = np.repeat(np.arange(entry.sequences), np.diff(starts))
    contents = output.contents(receipt, {JSON_MEMBER, TOKENS_MEMBER, *([listed] if listed else [])})
    raws = contents.get(JSON_MEMBER, [])
    ends = np.arange(1, entry.sequences + 1) * _PAST_ANY_POSITION
    if (docs := _plain_documents(raws)) is None:
        docs, ends = _any_documents(output.sample_jsons(entry, raws), pooled)
    positions, tokens = np.arange(len(sequences)) - starts[sequences], np.full(len(sequences), -1)
    try:
        if listed:
            positions[:] = np.frombuffer(b"".join(contents[listed]), "<i4")
        if TOKENS_MEMBER in contents and not pooled:
            token_starts = starts_of(receipt.members[TOKENS_MEMBER].sizes) // 4
            tokens[:] = np.frombuffer(b"".join(contents[TOKENS_MEMBER]), "<i4")[
                token_starts[sequences] + positions
            ]
    except (ValueError, LookupError):
        raise output.damaged(entry, "is damaged") from None
    doc_of_row = np.searchsorted(ends, sequences * _PAST_ANY_POSITION + positions, side="right")
    if pooled:
        positions[:] = -1
    kept = (
        np.delete(np.arange(len(sequences)), receipt.special_rows_of(hook)) if skip_special else slice(None)
    )
    return np.stack([sequences, positions, tokens, doc_of_row])[:, kept], docs


def _any_documents(samples: Sequence[SampleJson], pooled: bool) -> tuple[Documents, IntArray]:
    """Also where each ends, counted through the shard with _PAST_ANY_POSITION for a sequence."""
    docs: list[Mapping[str, Any]] = []
    ends: list[int] = []
    for sequence, sample in enumerate(samples):
        spans = sample["docs"]
        if len(spans) > 1 and not pooled:
            docs += spans
            ends += [sequence * _PAST_ANY_POSITION + end for end in _ends(spans)]
        else:
            docs.append(spans[0] if len(spans) == 1 else _shared_by(spans))
            ends.append((sequence + 1) * _PAST_ANY_POSITION)
    return Documents.of(docs), np.array(ends, np.int64)


def _plain_documents(raws: Sequence[bytes]) -> Documents | None:
    """Several times faster, for one document a sequence and columns that Arrow leaves as they are."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow.json import ReadOptions, read_json

    def values(array: pa.Array) -> list[Any]:
        # Arrow turns dates into timestamps, and a long integer into a float.
        is_exact = array.type == pa.float64() and not pc.any(pc.greater(pc.abs(array), 2.0**52)).as_py()
        if not is_exact and array.type not in (pa.string(), pa.int64(), pa.bool_(), pa.null()):
            raise TypeError(array.type)
        cells: list[Any] = array.to_pylist() if array.null_count else array.to_numpy(False).tolist()
        return cells

    lines = b"\n".join(raws)
    # Arrow would make a column of each key of a kept object, and it recurses without a limit.
    has_objects = lines.count(b":{") + lines.count(b"[{") > sum(map(lines.count, _OWN_OBJECTS))
    if has_objects or any(raw.count(b"[") > _DEEPEST for raw in raws if len(raw) > _DEEPEST):
        return None
    with contextlib.suppress(pa.ArrowException, LookupError, TypeError, ValueError, OverflowError):
        whole = ReadOptions(use_threads=False, block_size=len(lines) + 1)
        spans = read_json(pa.BufferReader(lines), whole)["docs"].chunk(0)
        docs = {part.name: spans.values.field(part.name) for part in spans.type.value_type}
        is_whole = not any(docs[name].null_count for name in DocSpan.__required_keys__)
        if is_whole and np.array_equal(spans.offsets, np.arange(len(raws) + 1)):
            kept = {part.name: values(docs["columns"].field(part.name)) for part in docs["columns"].type}
            return Documents(len(raws), {name: values(docs[name]) for name in _FIELDS if name in docs}, kept)
    return None


def _shared_by(spans: Sequence[DocSpan]) -> dict[str, Any]:
    """What stands for the document of a row that is pooled over several."""
    columns = {name: value for span in spans for name, value in span["columns"].items()}
    differing = [name for name in columns if any(s["columns"].get(name) != columns[name] for s in spans)]
    return {"byte": -1, "row": -1, "columns": columns | dict.fromkeys(differing), "differing": differing}


def read_column(split: JoinedSplit, hook: str, name: str, skip_special: bool) -> NDArray[Any]:
    """For each row of a hook, the value that its document has in a kept column."""
    origins = read_origins(split, hook, skip_special)
    kept = origins.docs.columns
    if origins.docs.count and name not in kept:
        raise DistcapError(
            f"{split.name} did not keep a column {name!r}.{suggestion(name, kept)} "
            f"It kept {', '.join(map(repr, kept)) or 'none'}; data.keep chooses them."
        )
    if name in origins.docs.differing:
        raise DistcapError(
            f"a row of {split.name} is pooled over several documents that differ in {name!r}, so it "
            "has no one value. Capture with tokens.mode=truncate."
        )
    return typed(kept.get(name, []), name)[origins.doc_of_row]
