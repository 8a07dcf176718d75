"""Maps rows back to their tokens, documents and kept columns."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError, suggestion
from distcap.format.output.reader import StoredSample
from distcap.format.row_selection import positions_of
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import DocSpan
from distcap.read.rows import index_of
from distcap.read.split import IntArray, StoredSplit
from distcap.storage.background import map_ahead

# A leading zero marks a code, such as 007, and not a number.
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9][0-9]{0,17})(\.[0-9]*)?|(\.[0-9]+))([eE][+-]?[0-9]{1,3})?")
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
    return docs[int(_docs_at(docs, np.array([position]))[0])] if docs else None


def _docs_at(docs: Sequence[DocSpan], positions: NDArray[Any]) -> IntArray:
    """A BOS or separator counts with the document that it opens, and a closing token with the last."""
    return np.searchsorted([doc["end"] for doc in docs[:-1]], positions, side="right")


def read_column(split: StoredSplit, hook: str, name: str, skip_special: bool) -> NDArray[Any]:
    """For each row of a hook, the value that its document has in a kept column."""
    values: list[Any] = []
    choices = [np.empty(0, np.int64)]
    ahead = split.output.folder.requests_at_once
    shards = map_ahead(
        lambda entry: _shard_column(split, entry, hook, name, skip_special), split.entries, ahead
    )
    for shard_values, shard_choices in shards:
        choices.append(shard_choices + len(values))
        values += shard_values
    return typed(values, name)[np.concatenate(choices)]


def _shard_column(
    split: StoredSplit, entry: ShardEntry, hook: str, name: str, skip_special: bool
) -> tuple[list[Any], IntArray]:
    """The values of a shard's documents, and which of them each row has."""
    output = split.output
    receipt = output.receipt(entry)
    index = index_of(output, receipt, [hook])
    values: list[Any] = []
    choices = [np.empty(0, np.int64)]
    for sample, rows in zip(output.samples(entry, receipt=receipt), np.diff(index.starts), strict=True):
        docs = sample.json["docs"]
        found = list(_values(split, docs, name))
        if output.manifest.rows.pool and any(value != found[0] for value in found):
            raise DistcapError(
                f"a row of {split.name} is the mean over several documents that differ in {name!r}, so it "
                "has no one value. Capture with tokens.mode=truncate."
            )
        positions = positions_of(sample, rows)
        choices.append(len(values) + _docs_at(docs, positions))
        values += found
    chosen = np.concatenate(choices)
    return values, np.delete(chosen, receipt.special_rows) if skip_special else chosen


def _values(split: StoredSplit, docs: Sequence[DocSpan], name: str) -> Iterator[Any]:
    for columns in [doc["columns"] for doc in docs] or [{}]:
        if name not in columns:
            raise DistcapError(
                f"{split.name} did not keep a column {name!r}.{suggestion(name, columns)} "
                f"It kept {', '.join(map(repr, columns)) or 'none'}; data.keep chooses them."
            )
        yield columns[name]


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
