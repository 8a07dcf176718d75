"""The numbers behind the report: from the statistics where they suffice, else from a bounded sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from distcap.format.names import TOKENS_MEMBER
from distcap.format.plan.hooks import HookRecord
from distcap.format.shard.receipt import Receipt
from distcap.inspection.values import TokenMetric
from distcap.read.split import StoredSplit, row_counts
from distcap.storage.background import map_ahead

T = TypeVar("T")

SAMPLED_SHARDS = 32
SAMPLED_SEQUENCES = 512
SAMPLED_BYTES = 200_000_000
PLOTTED_HOOKS = 6
_NAMED_CHANNELS = 3


class HookSummary(NamedTuple):
    """Over content rows, or over all where there are no others."""

    name: str
    record: HookRecord
    mean_norm: float
    special_norm: float | None
    """The mean norm of special tokens' rows."""
    rms: NDArray[np.float64]
    """Each channel's root mean square."""
    share_positive: NDArray[np.float64]

    @property
    def has_channels(self) -> bool:
        """An SAE's latents have a section of their own."""
        return self.record.width > 1 and not self.record.sae

    @property
    def has_norms(self) -> bool:
        """Whether norms and outliers mean anything."""
        return self.has_channels and self.record.store != "sign"

    @property
    def largest_channels(self) -> list[int]:
        return [int(channel) for channel in np.argsort(-self.rms, kind="stable")[:_NAMED_CHANNELS]]

    @property
    def relative_rms(self) -> NDArray[np.float64]:
        """As multiples of the median channel's. Channels that are always zero do not count towards it."""
        return self.rms / np.median(self.rms[self.rms > 0]) if self.rms.any() else self.rms


@dataclass(frozen=True)
class OutputSummary:
    hooks: list[HookSummary]
    plotted: list[HookSummary]
    """Few enough to tell apart, among those that have channels."""
    lengths: NDArray[np.int64]
    """Of the sequences in the sampled shards."""
    norms_by_position: dict[str, NDArray[np.float64]]
    """Mean norms. NaN at positions that no sampled sequence has."""
    sampled: int
    """The sequences behind those norms."""

    @property
    def latents(self) -> list[HookSummary]:
        return [hook for hook in self.hooks if hook.record.sae]


def spread(items: Sequence[T], most: int) -> list[T]:
    """The middles of equal parts. The ends, be they layers or sequences, are the least typical."""
    parts = min(most, len(items))
    return [items[(2 * part + 1) * len(items) // (2 * parts)] for part in range(parts)]


def summarise(split: StoredSplit) -> OutputSummary:
    output = split.output
    hooks = [found for name in split.hooks if (found := _of_hook(split, name))]
    plotted = _plotted_hooks([hook for hook in hooks if hook.has_channels])
    entries = spread([entry for entry in split.entries if entry.sequences], SAMPLED_SHARDS)
    receipts = list(map_ahead(output.receipt, entries, output.folder.requests_at_once))
    lengths = np.concatenate([_lengths(split, receipt) for receipt in receipts])
    by_position = [hook.name for hook in plotted if hook.has_norms and not split.is_pooled(hook.name)]
    return OutputSummary(hooks, plotted, lengths, *_norms_by_position(split, receipts, by_position))


def _plotted_hooks(hooks: Sequence[HookSummary]) -> list[HookSummary]:
    """Equally many of each site, spread over its layers."""
    sites = spread(list(dict.fromkeys(hook.record.site for hook in hooks)), PLOTTED_HOOKS)
    groups = sorted(([hook for hook in hooks if hook.record.site == site] for site in sites), key=len)
    chosen: list[HookSummary] = []
    for done, group in enumerate(groups):
        chosen += spread(group, (PLOTTED_HOOKS - len(chosen)) // (len(groups) - done))
    return sorted(chosen, key=lambda hook: sites.index(hook.record.site))


def _of_hook(split: StoredSplit, name: str) -> HookSummary | None:
    every = split.output.statistics(split.split, name)
    if not every:
        return None
    content = split.output.statistics(split.split, name, "content") or every
    special = int(every["count"] - content["count"])
    special_sum = float(every["mean_norm"] * every["count"] - content["mean_norm"] * content["count"])
    return HookSummary(
        name,
        split.hooks[name],
        mean_norm=float(content["mean_norm"]),
        special_norm=special_sum / special if special else None,
        rms=np.hypot(content["mean"], content["std"]),
        share_positive=content["share_positive"],
    )


def _lengths(split: StoredSplit, receipt: Receipt) -> NDArray[np.int64]:
    if TOKENS_MEMBER in receipt.members:
        return np.array(receipt.members[TOKENS_MEMBER].sizes, np.int64) // 4
    return row_counts(receipt, next(iter(split.hooks.values())))


def _norms_by_position(
    split: StoredSplit, receipts: Sequence[Receipt], hooks: Sequence[str]
) -> tuple[dict[str, NDArray[np.float64]], int]:
    if not hooks:
        return {}, 0
    records = [split.hooks[name] for name in hooks]
    size = sum(
        r.shard.rows_of(n) * h.row_bytes for r in receipts for n, h in zip(hooks, records, strict=True)
    )
    sequences = sum(receipt.shard.sequences for receipt in receipts)
    count = max(1, min(SAMPLED_SEQUENCES, SAMPLED_BYTES * sequences // max(size, 1)))
    receipts = spread(receipts, count)

    def read(receipt: Receipt) -> list[list[tuple[NDArray[Any], NDArray[Any]]]]:
        indices = spread(range(receipt.shard.sequences), count // len(receipts))
        metrics = [TokenMetric(split, name) for name in hooks]
        samples = split.output.samples(receipt.shard, hooks, indices, receipt)
        return [
            [(metric.positions(sample), metric.values(sample)) for metric in metrics] for sample in samples
        ]

    ahead = min(split.output.folder.requests_at_once, 4)
    found = [sample for samples in map_ahead(read, receipts, ahead) for sample in samples]
    means = {}
    for name, pairs in zip(hooks, zip(*found, strict=True), strict=True):
        positions, norms = map(np.concatenate, zip(*pairs, strict=True))
        with np.errstate(invalid="ignore"):
            means[name] = np.bincount(positions, norms) / np.bincount(positions)
    return means, len(found)
