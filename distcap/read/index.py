"""Where a shard's rows lie in its tar: the part of a receipt that a reader keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distcap.errors import DistcapError
from distcap.read.scanning import row_counts
from distcap.read.split import Numbers, starts_of
from distcap.store.hooks import Member
from distcap.store.output import Output
from distcap.store.receipt import Receipt, ShardEntry


@dataclass(frozen=True, slots=True)
class RowIndex:
    """For hooks whose rows are aligned. Rows are counted through the shard."""

    starts: Numbers
    """Each sequence's first row, and then the shard's end."""
    offsets: dict[str, Numbers]
    """By member, the byte at which each sequence's rows begin."""
    content_before: Numbers
    """For each special row, how many content rows precede it."""

    def stored_rows(self, content_rows: Numbers) -> Numbers:
        """Rows that were counted without the special ones, counted with them."""
        return content_rows + np.searchsorted(self.content_before, content_rows, side="right")

    def runs(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Cut rising rows into runs that lie side by side in the tar: each one's first place and sequence."""
        sequences = np.searchsorted(self.starts, rows, side="right") - 1
        first = np.ones(len(rows), bool)
        first[1:] = (rows[1:] - rows[:-1] != 1) | (sequences[1:] != sequences[:-1])
        places = np.flatnonzero(first)
        return places, sequences[places]

    def bytes_at(self, member: Member, sequences: Numbers, rows: Numbers) -> Numbers:
        return self.offsets[member.name][sequences] + (rows - self.starts[sequences]) * member.row_bytes


def index_bytes(entry: ShardEntry, members: int) -> int:
    """About the memory that a shard's index takes."""
    return 1000 + 8 * (entry.sequences * (1 + members) + entry.special_rows)


def index_of(output: Output, receipt: Receipt, hooks: Sequence[str]) -> RowIndex:
    damage = output.damaged(receipt.shard, "has a receipt that does not fit its hooks")
    offsets, counts = {}, {}
    for hook in hooks:
        record = output.manifest.hooks[hook]
        counts[hook] = row_counts(receipt, record)
        for member in record.layout:
            index = receipt.members[member.name]
            if not np.array_equal(index.sizes, counts[hook] * member.row_bytes):
                raise damage
            offsets[member.name] = np.array(index.offsets, np.int64)
        if not np.array_equal(counts[hook], counts[hooks[0]]):
            raise unaligned(hooks[0], hook)
    starts = starts_of(counts[hooks[0]].tolist())
    special = np.array(receipt.special_rows, np.int64)
    if (np.diff(special, append=starts[-1]) <= 0).any():
        raise damage
    return RowIndex(starts, offsets, special - np.arange(len(special)))


def unaligned(hook: str, other: str) -> DistcapError:
    return DistcapError(
        f"{hook!r} and {other!r} differ in their number of rows, so their rows cannot be aligned. "
        "Read them one at a time."
    )
