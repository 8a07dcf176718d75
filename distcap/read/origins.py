"""Maps rows back to their tokens, documents and kept columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError, suggestion
from distcap.format.names import JSON_MEMBER, TOKENS_MEMBER
from distcap.format.output.reader import StoredSample
from distcap.format.plan.geometry import Geometry
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import DocSpan
from distcap.read.cells import typed
from distcap.read.joined import JoinedSplit
from distcap.read.rows import index_of
from distcap.read.split import IntArray, StoredSplit, starts_of
from distcap.storage.background import map_ahead

_PAST_ANY_POSITION = 2**31
_OPTIONAL_FIELDS = ("path", "start_seconds", "seconds")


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

    def add(self, spans: Sequence[Mapping[str, Any]]) -> None:
        present = set(chain.from_iterable(spans))
        self._extend(self.fields, spans, [name for name in _OPTIONAL_FIELDS if name in present])
        columns = [span["columns"] for span in spans]
        self._extend(self.columns, columns, chain.from_iterable(columns))
        if "differing" in present:
            self.differing.update(name for span in spans for name in span.get("differing", ()))
        self.count += len(spans)

    def _extend(
        self, lists: dict[str, list[Any]], records: Sequence[Mapping[str, Any]], names: Iterable[str]
    ) -> None:
        for name in dict.fromkeys(chain(lists, names)):
            if name not in lists:
                lists[name] = [None] * self.count
            lists[name] += [record.get(name) for record in records]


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
    for first, (own, spans) in zip(firsts, found, strict=False):
        arrays.append(own + np.array([[first], [0], [0], [docs.count]]))
        docs.add(spans)
    sequences, positions, tokens, doc_of_row = np.concatenate(arrays, axis=1)
    return RowOrigins(sequences, positions, tokens, doc_of_row, docs)


def _shard_origins(
    split: StoredSplit, entry: ShardEntry, hook: str, skip_special: bool
) -> tuple[IntArray, list[Mapping[str, Any]]]:
    """The four arrays of `RowOrigins`, counted from the shard's start, and its documents."""
    output, pooled, listed = split.output, split.is_pooled(hook), split.positions_member(hook)
    receipt = output.receipt(entry)
    starts = index_of(output, receipt, [hook]).starts
    sequences = np.repeat(np.arange(entry.sequences), np.diff(starts))
    contents = output.contents(receipt, {JSON_MEMBER, TOKENS_MEMBER, *([listed] if listed else [])})
    docs: list[Mapping[str, Any]] = []
    ends: list[int] = []  # Through the shard, each sequence taking _PAST_ANY_POSITION.
    for sequence, sample in enumerate(output.sample_jsons(entry, contents.get(JSON_MEMBER, []))):
        spans = sample["docs"]
        if len(spans) > 1 and not pooled:
            docs += spans
            ends += [sequence * _PAST_ANY_POSITION + end for end in _ends(spans)]
        else:
            docs.append(spans[0] if len(spans) == 1 else _shared_by(spans))
            ends.append((sequence + 1) * _PAST_ANY_POSITION)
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
