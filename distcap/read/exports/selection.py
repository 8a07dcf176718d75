"""The part of an output that an export takes: one split and some hooks, as plain arrays."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.read.scanning import dense_rows, is_pair, row_counts, scan
from distcap.store.output import Output, StoredSample
from distcap.store.records import Split

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""

FLOAT16_MAX = float(np.finfo(np.float16).max)


class Exported(NamedTuple):
    sequences: int
    notes: Sequence[str] = ()
    """What was left out, and what the reader must be told."""


@dataclass(frozen=True)
class Selection:
    output: Output
    split: Split
    hooks: list[str]
    dtype: str | None = None
    progress: Progress = field(default=lambda done, total: None)

    def dtype_of(self, hook: str, *, signs: bool = True) -> np.dtype[Any]:
        """Unless one was asked for, the smallest that loses nothing. `signs` says that bool will do."""
        store = self.output.manifest.hooks[hook].store
        if store == "sign" and signs and self.dtype is None:
            return np.dtype(np.bool_)
        return np.dtype(self.dtype or ("float16" if store in ("float16", "sign") else "float32"))

    def dense_bytes(self, *, signs: bool = True) -> int:
        manifest = self.output.manifest
        return sum(
            manifest.totals[self.split].rows[hook]
            * self.columns(hook)
            * self.dtype_of(hook, signs=signs).itemsize
            for hook in self.hooks
        )

    def columns(self, hook: str) -> int:
        record = self.output.manifest.hooks[hook]
        return record.layout[0].columns if is_pair(record) else record.width

    def refuse_overflow(self) -> None:
        """From the statistics, so that it is known before hours of writing."""
        for hook in self.hooks if self.dtype == "float16" else ():
            found = self.output.statistics(self.split, hook)
            peak = max(float(found["max"].max()), -float(found["min"].min())) if found else 0.0
            if peak > FLOAT16_MAX:
                raise DistcapError(
                    f"{hook} reaches {peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}. "
                    "Use --dtype float32."
                )

    def refuse_pairs(self, format: str) -> None:
        for hook in self.hooks:
            if is_pair(self.output.manifest.hooks[hook]):
                raise DistcapError(
                    f"{hook} is stored as values and indices, which --format {format} cannot hold. "
                    "Use --format datasets, or name the other hooks with --hook."
                )

    def lengths(self) -> dict[str, Counter[int]]:
        """For each hook, how many samples have each number of rows. Reads only receipts."""
        lengths: dict[str, Counter[int]] = {hook: Counter() for hook in self.hooks}
        for entry in self.output.shards(self.split):
            receipt = self.output.receipt(entry)
            for hook in self.hooks:
                lengths[hook].update(row_counts(receipt, self.output.manifest.hooks[hook]).tolist())
        return lengths

    def samples(self) -> Iterator[tuple[str, StoredSample]]:
        """Each with its key, in the output's order."""
        total = self.output.manifest.totals[self.split].sequences
        found = scan(self.output, self.output.shards(self.split), self.hooks)
        for done, (entry, sample) in enumerate(found, start=1):
            yield entry.shard.lane.key(sample.ordinal), sample
            self.progress(done, total)

    def rows(self, sample: StoredSample, hook: str, *, signs: bool = True) -> NDArray[Any]:
        rows = dense_rows(self.output.manifest.hooks[hook], sample)
        return rows.astype(self.dtype_of(hook, signs=signs), copy=False)


def in_batches(
    records: Iterable[dict[str, Any]], most_bytes: int, most_records: int = 10_000
) -> Iterator[list[dict[str, Any]]]:
    """Runs of records, each ended by the one that fills it."""
    batch: list[dict[str, Any]] = []
    size = 0
    for record in records:
        batch.append(record)
        size += sum(value.nbytes for value in record.values() if isinstance(value, np.ndarray))
        if size >= most_bytes or len(batch) == most_records:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
