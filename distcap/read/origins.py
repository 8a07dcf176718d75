"""Maps rows back to their tokens, documents and kept columns."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError, suggestion
from distcap.format.names import JSON_MEMBER, TOKENS_MEMBER
from distcap.format.output.reader import StoredSample
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import DocSpan
from distcap.read.joined import JoinedSplit
from distcap.read.rows import index_of
from distcap.read.split import IntArray, StoredSplit, starts_of
from distcap.storage.background import map_ahead

# A leading zero marks a code, such as 007, and not a number.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]{0,17})(\.[0-9]*)?|(\.[0-9]+))([eE][+-]?[0-9]{1,3})?")
_PAST_ANY_POSITION = 2**31
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Where a row came from."""

    sequence: int
    position: int | None
    """In the sequence. None for a mean over positions."""
    token: int | None
    before: list[int]
    after: list[int]
    """The tokens on either side of it."""
    doc: DocSpan | None
    columns: dict[str, Any]


def origin_of(split: StoredSplit, sequence: int, sample: StoredSample, offset: int, context: int) -> Origin:
    """Of the row at `offset` among its sequence's rows."""
    docs, tokens = sample.json["docs"], [] if sample.tokens is None else sample.tokens.tolist()
    pooled = split.manifest.rows.pool
    position = offset if sample.positions is None else int(sample.positions[offset])
    doc = None if pooled and len(docs) > 1 else doc_at(docs, position)
    columns = doc["columns"] if doc else {}
    if pooled or not tokens:
        return Origin(sequence, None if pooled else position, None, [], [], doc, columns)
    before, after = tokens[max(0, position - context) : position], tokens[position + 1 :][:context]
    return Origin(sequence, position, tokens[position], before, after, doc, columns)


def doc_at(docs: Sequence[DocSpan], position: int) -> DocSpan | None:
    return docs[int(np.searchsorted(_ends(docs), position, side="right"))] if docs else None


def _ends(docs: Sequence[DocSpan]) -> list[int]:
    """A BOS or separator counts with the document that it opens, and a closing token with the last."""
    return [*(doc["end"] for doc in docs[:-1]), _PAST_ANY_POSITION]


class RowDocument(NamedTuple):
    """A row's document. Of a row pooled over several, what they have in common; a missing number is -1."""

    file: str | None
    byte: int
    row: int
    columns: dict[str, Any]
    differing: Sequence[str] = ()
    """The kept columns in which pooled documents differ."""


class RowOrigins(NamedTuple):
    """The arrays have an entry for each row: -1 where it has no position or token."""

    sequences: IntArray
    positions: IntArray
    tokens: IntArray
    doc_of_row: IntArray
    docs: list[RowDocument]


def read_origins(split: JoinedSplit, hook: str, skip_special: bool) -> RowOrigins:
    shards = [(part, entry) for part in split.parts for entry in part.entries]
    firsts = starts_of(entry.sequences for _, entry in shards)
    ahead = max(part.output.folder.requests_at_once for part in split.parts)
    docs: list[RowDocument] = []
    arrays = [np.empty((4, 0), np.int64)]
    found = map_ahead(lambda shard: _shard_origins(*shard, hook, skip_special), shards, ahead)
    for first, own in zip(firsts, found, strict=False):
        arrays.append(
            np.stack([own.sequences + first, own.positions, own.tokens, own.doc_of_row + len(docs)])
        )
        docs += own.docs
    sequences, positions, tokens, doc_of_row = np.concatenate(arrays, axis=1)
    return RowOrigins(sequences, positions, tokens, doc_of_row, docs)


def _shard_origins(split: StoredSplit, entry: ShardEntry, hook: str, skip_special: bool) -> RowOrigins:
    output, pooled, listed = split.output, split.is_pooled(hook), split.positions_member(hook)
    receipt = output.receipt(entry)
    starts = index_of(output, receipt, [hook]).starts
    sequences = np.repeat(np.arange(entry.sequences), np.diff(starts))
    contents = output.contents(receipt, {JSON_MEMBER, TOKENS_MEMBER, *([listed] if listed else [])})
    docs: list[RowDocument] = []
    ends: list[int] = []  # Through the shard, each sequence taking _PAST_ANY_POSITION.
    for sequence, raw in enumerate(contents[JSON_MEMBER]):
        spans = output.sample_json(entry, raw)["docs"]
        if len(spans) > 1 and not pooled:
            docs += [_document([span]) for span in spans]
            ends += [sequence * _PAST_ANY_POSITION + end for end in _ends(spans)]
        else:
            docs.append(_document(spans))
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
    kept = np.delete(np.arange(len(sequences)), receipt.special_rows) if skip_special else slice(None)
    return RowOrigins(sequences[kept], positions[kept], tokens[kept], doc_of_row[kept], docs)


def _document(spans: Sequence[DocSpan]) -> RowDocument:
    if len(spans) == 1:
        span = spans[0]
        return RowDocument(span["file"], span["byte"], span["row"], span["columns"])
    columns = {name: value for span in spans for name, value in span["columns"].items()}
    differing = [name for name in columns if any(s["columns"].get(name) != columns[name] for s in spans)]
    return RowDocument(None, -1, -1, columns | dict.fromkeys(differing), differing)


def read_column(split: JoinedSplit, hook: str, name: str, skip_special: bool) -> NDArray[Any]:
    """For each row of a hook, the value that its document has in a kept column."""
    origins = read_origins(split, hook, skip_special)
    kept = dict.fromkeys(column for doc in origins.docs for column in doc.columns)
    if origins.docs and name not in kept:
        raise DistcapError(
            f"{split.name} did not keep a column {name!r}.{suggestion(name, kept)} "
            f"It kept {', '.join(map(repr, kept)) or 'none'}; data.keep chooses them."
        )
    for doc in origins.docs:
        if name in doc.differing:
            raise DistcapError(
                f"a row of {split.name} is the mean over several documents that differ in {name!r}, so it "
                "has no one value. Capture with tokens.mode=truncate."
            )
    return typed([doc.columns.get(name) for doc in origins.docs], name)[origins.doc_of_row]


def typed(values: Sequence[Any], name: str = "") -> NDArray[Any]:
    """Numbers if every value is one, also as text from a CSV; else the values as they are."""
    numbers = [_number(value) for value in values]
    if None in numbers:
        return np.fromiter(values, object, len(values))
    column = np.array(numbers)
    _warn_of_merged_labels(values, column, name)
    return column


def _warn_of_merged_labels(values: Sequence[Any], column: NDArray[Any], name: str) -> None:
    spellings: dict[float, str] = {}
    for value, number in dict(zip(values, column.tolist(), strict=True)).items():
        if isinstance(value, str) and spellings.setdefault(number, value.strip()) != value.strip():
            _log.warning(
                "column %r holds both %r and %r, which become the one number %s. If they are different "
                "labels, take the text from acts.locate(row).columns.",
                *(name, spellings[number], value.strip(), number),
            )
            return


def _number(value: Any) -> float | None:
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip())):
        return float(value) if any(match.groups()) else int(value)
    fits = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return value if fits else None
