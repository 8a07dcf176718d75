"""What an export reads: one split and some of its hooks, as plain arrays."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.output.reader import OnProgress, StoredSample
from distcap.job.quantities import counted
from distcap.read.split import StoredSplit, dense_rows, is_pair, row_counts

FLOAT16_MAX = float(np.finfo(np.float16).max)


class Exported(NamedTuple):
    sequences: int
    notes: Sequence[str] = ()
    """What was left out, and what the reader must be told."""


@dataclass(frozen=True)
class ExportSource:
    split: StoredSplit
    hooks: list[str]
    dtype: str | None
    progress: OnProgress

    def dtype_of(self, hook: str, *, signs: bool = True) -> np.dtype[Any]:
        """Unless one was asked for, the smallest that loses nothing. `signs` says that bool will do."""
        store = self.split.hooks[hook].store
        if store == "sign" and signs and self.dtype is None:
            return np.dtype(np.bool_)
        return np.dtype(self.dtype or ("float16" if store in ("float16", "sign") else "float32"))

    def dense_bytes(self, *, signs: bool = True) -> int:
        return sum(
            self.split.rows(hook) * self.columns(hook) * self.dtype_of(hook, signs=signs).itemsize
            for hook in self.hooks
        )

    def columns(self, hook: str) -> int:
        record = self.split.hooks[hook]
        return record.layout[0].columns if is_pair(record) else record.width

    def refuse_overflow(self) -> None:
        """From the statistics, so that it is known before hours of writing."""
        for hook in self.hooks if self.dtype == "float16" else ():
            if (peak := self.split.peak(hook)) > FLOAT16_MAX:
                raise DistcapError(
                    f"{hook} reaches {peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}. "
                    "Use --dtype float32."
                )

    def refuse_pairs(self, format: str) -> None:
        for hook in self.hooks:
            if is_pair(self.split.hooks[hook]):
                raise DistcapError(
                    f"{hook} is stored as values and indices, which --format {format} cannot hold. "
                    "Use --format datasets, or name the other hooks with --hook."
                )

    def lengths(self) -> dict[str, Counter[int]]:
        """For each hook, how many samples have each number of rows. Reads only receipts."""
        lengths: dict[str, Counter[int]] = {hook: Counter() for hook in self.hooks}
        for entry in self.split.entries:
            receipt = self.split.output.receipt(entry)
            for hook in self.hooks:
                lengths[hook].update(row_counts(receipt, self.split.hooks[hook]).tolist())
        return lengths

    def samples(self) -> Iterator[tuple[str, StoredSample]]:
        """Each with its key, in the output's order."""
        found = self.split.scan(self.hooks, self.split.entries)
        for done, (entry, sample) in enumerate(found, start=1):
            yield entry.shard.lane.key(sample.ordinal), sample
            self.progress(done, self.split.sequences)

    def rows(self, sample: StoredSample, hook: str, *, signs: bool = True) -> NDArray[Any]:
        rows = dense_rows(self.split.hooks[hook], sample)
        return rows.astype(self.dtype_of(hook, signs=signs), copy=False)


def short_ones_note(source: ExportSource, full: int, length: int) -> list[str]:
    others = source.split.sequences - full
    how = "shorter or longer" if source.split.manifest.job.get("generation") else "shorter"
    return [f"Left out {counted(others, 'sequence')} {how} than {length:,} tokens."] if others else []


def array_bytes(record: dict[str, Any]) -> int:
    return sum(value.nbytes for value in record.values() if isinstance(value, np.ndarray))
