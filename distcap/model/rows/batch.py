"""One batch's rows, on their way from the forward thread to the writer."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord, decode
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Group, Statistics, combined
from distcap.model.rows.encoding import encode
from distcap.model.rows.moments import finished, partial_sums
from distcap.model.rows.selection import Selection
from distcap.model.rows.transfer import Transfer
from distcap.model.subject import Rows


class Captured(NamedTuple):
    members: list[dict[str, NDArray[Any]]]
    """For each of the batch's samples, by member name: C-contiguous `[rows, columns]`."""
    statistics: Statistics


class Sent(NamedTuple):
    """One hook's host arrays, which may still be filling."""

    record: HookRecord
    counts: list[int]
    """Rows a sample."""
    members: list[NDArray[Any]]
    witness: NDArray[Any] | None
    sums: list[tuple[Group, int, NDArray[Any]]]


def send(rows: Rows, record: HookRecord, selection: Selection, transfer: Transfer) -> Sent:
    """On the forward thread: all the arithmetic, and no waiting."""
    counts = selection.counts(len(rows.values))
    if rows.indices is not None:
        values, indices = transfer.send(rows.values), transfer.send(rows.indices.int())
        return Sent(record, counts, [values, indices], values, [])
    encoded = encode(rows.values, record.store, borrowed=rows.borrowed)
    members = [transfer.send(member) for member in encoded.members]
    sent = {id(tensor): array for tensor, array in zip(encoded.members, members, strict=True)}
    witness = None
    if encoded.witness is not None:
        witness = sent[id(encoded.witness)] if id(encoded.witness) in sent else transfer.send(encoded.witness)
    parts = [
        (group, count, sums)
        for group, chosen in selection.groups.items()
        for count, sums in partial_sums(encoded.stored, chosen)
    ]
    stacked = transfer.send(torch.stack([sums for *_, sums in parts]))
    sums = [(group, count, row) for (group, count, _), row in zip(parts, stacked, strict=True)]
    return Sent(record, counts, members, witness, sums)


class Batch:
    def __init__(
        self,
        indices: list[int],
        selection: Selection,
        hooks: Mapping[str, Sent],
        transfer: Transfer,
        compute_dtype: str,
    ) -> None:
        self.indices = indices
        """Into the shard's samples."""
        self.nbytes = transfer.nbytes
        """The host memory that it holds."""
        self.padding = selection.padding
        """Computed positions that were padding."""
        self._samples: Sequence[Sample] = selection.samples
        self._hooks, self._compute_dtype = hooks, compute_dtype
        self._waits: list[Callable[[], None]] = transfer.waits()

    def wait(self) -> Captured:
        """On the writer's thread, in NumPy alone: torch would fight the forward pass for the cores."""
        for wait in self._waits:
            wait()
        members: list[dict[str, NDArray[Any]]] = [{} for _ in self.indices]
        statistics: Statistics = {}
        for name, sent in self._hooks.items():
            self._check_finite(name, sent)
            statistics |= combined({(name, group): finished(count, sums)} for group, count, sums in sent.sums)
            for of_sample, count, end in zip(members, sent.counts, accumulate(sent.counts), strict=True):
                for member, array in zip(sent.record.members, sent.members, strict=True):
                    of_sample[member] = array[end - count : end]
        return Captured(members, statistics)

    def _check_finite(self, name: str, sent: Sent) -> None:
        witness = sent.witness
        if witness is None:
            # The sums hold each channel's least and greatest value, so the rows need no look of their own.
            if all(np.isfinite(sums).all() for *_, sums in sent.sums):
                return
            witness = decode(sent.record, sent.members)
        bad = np.flatnonzero(~np.isfinite(witness).all(axis=1))
        if len(bad) == 0:
            return
        ends = np.cumsum(sent.counts)
        number = int(np.searchsorted(ends, bad[0], side="right"))
        sample, row = self._samples[number], int(bad[0] - ends[number] + sent.counts[number])
        position = row if sample.positions is None else int(sample.positions[row])
        overflow = not np.isnan(witness[bad[0]]).any()
        raise DistcapError(
            f"{name} is not finite at position {position} of the sequence from {sample.origin(position)}. "
            f"{self._remedy(sent.record, overflow=overflow)}"
        )

    def _remedy(self, record: HookRecord, *, overflow: bool) -> str:
        if self._compute_dtype == "float16":
            return "float16 ends at 65,504: set model.dtype=bfloat16 or float32, and a store to match."
        if record.store == "float16" and overflow:
            return "float16 ends at 65,504: store this hook as bfloat16 or float32 (capture.store)."
        other_dtype = "" if self._compute_dtype == "float32" else ", or try model.dtype=float32"
        return f"The model itself gave that value: check its weights and that input{other_dtype}."
