"""One number for each token of a sample, and the rows where that number is largest."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.errors import DistcapError
from distcap.format.output.reader import OnProgress, StoredSample
from distcap.format.plan.hooks import HookRecord
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import origin_among
from distcap.format.shard.statistics import read_statistics
from distcap.read.origins import doc_at, place_of
from distcap.read.split import StoredSplit, dense_rows, is_pair
from distcap.storage.background import map_ahead

CONTEXT_BEFORE, CONTEXT_AFTER = 16, 6
"""The tokens that are shown around a hit."""


class Hit(NamedTuple):
    value: float
    number: int
    """The sample's index in its split, as in `acts[number]`."""
    position: int


@dataclass(frozen=True)
class TokenMetric:
    """What is shown of a row: one channel, or else its norm, or its largest logit or latent."""

    split: StoredSplit
    hook: str
    channel: int | None = None

    def __post_init__(self) -> None:
        if self.channel is not None and not 0 <= self.channel < self.record.width:
            raise DistcapError(
                f"--channel {self.channel}: {self.hook} has channels 0 to {self.record.width - 1}."
            )

    @property
    def record(self) -> HookRecord:
        return self.split.hooks[self.hook]

    @property
    def label(self) -> str:
        if self.channel is not None:
            return f"{self.hook}, {'latent' if self.record.sae else 'channel'} {self.channel}"
        if self.record.width == 1:
            return self.hook
        return f"the {'largest' if is_pair(self.record) or self.record.sae else 'norm'} of {self.hook}"

    def values(self, sample: StoredSample) -> NDArray[np.float64]:
        """One for each row. NaN for a logit that is not among those stored."""
        record = self.record
        if is_pair(record) or record.sae:
            largest, indices = (sample.members[name] for name in record.members)
            if self.channel is not None:
                largest = np.where(indices == self.channel, largest, 0 if record.sae else np.nan)
            return np.asarray(np.fmax.reduce(largest, axis=1), np.float64)
        rows = dense_rows(record, sample)
        if self.channel is not None or record.width == 1:
            return rows[:, self.channel or 0].astype(np.float64)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))

    def strongest_latent(self, sample: StoredSample, position: int) -> int:
        values, indices = (sample.members[name] for name in self.record.members)
        row = np.searchsorted(self.positions(sample), position)
        return int(indices[row, values[row].argmax()])

    def positions(self, sample: StoredSample) -> NDArray[np.int32]:
        """Of the rows."""
        rows = len(sample.members[self.record.members[0]])
        return sample.positions_of(self.hook, rows)

    def special(self, sample: StoredSample) -> NDArray[np.bool_]:
        """For each row, whether it is of a special token, a class token, a register or padding."""
        positions, tokens = self.positions(sample), self.split.manifest.tokens
        if not self.split.is_pooled(self.hook):
            if (geometry := self.record.geometry) is not None:
                return geometry.special_at(sample.json["docs"][0].get("seconds"))[positions]
            if tokens is not None and sample.tokens is not None:
                return np.isin(sample.tokens[positions], tokens.special_ids)
        return np.zeros(len(positions), bool)

    def origin(self, sample: StoredSample, position: int) -> str:
        """A row's document, and its patch or time if it has one."""
        doc, is_pooled = doc_at(sample.json["docs"], position), self.split.is_pooled(self.hook)
        patch, time = (None, None) if is_pooled else place_of(self.record.geometry, doc, position)
        if doc is not None and time is not None:
            return f"{origin_among([doc | {'start_seconds': 0}], sample.ordinal, position)}, at {time:.2f} s"
        return origin_among([doc] if doc else [], sample.ordinal, position) + (
            f", patch {patch}" if patch else ""
        )

    def by_token(self, sample: StoredSample) -> dict[int, float]:
        """The values by position, without those that are not stored."""
        pairs = zip(self.positions(sample).tolist(), self.values(sample).tolist(), strict=True)
        return {position: value for position, value in pairs if not math.isnan(value)}


def top_hits(metric: TokenMetric, count: int, *, skip_special: bool, progress: OnProgress) -> list[Hit]:
    """The largest values of the whole split; of equal ones, the earliest. A latent at zero is no hit."""
    split = metric.split
    output, entries, firsts = split.output, split.entries, split.sequence_starts.tolist()
    bounds = list(
        map_ahead(lambda e: _upper_bound(metric, e, skip_special), entries, output.folder.requests_at_once)
    )
    floor = 0 if metric.record.sae else -math.inf
    best: list[tuple[float, int, int]] = []  # A heap of (value, -number, -position).
    for done, shard in enumerate(sorted(range(len(entries)), key=lambda i: -bounds[i])):
        if bounds[shard] <= floor or (len(best) == count and (bounds[shard], -firsts[shard], 0) < best[0]):
            break
        progress(done, len(entries))
        for number, (_, sample) in enumerate(split.scan([metric.hook], [entries[shard]]), firsts[shard]):
            values, positions = metric.values(sample), metric.positions(sample)
            rows = np.flatnonzero(values >= best[0][0] if len(best) == count else values > floor)
            if skip_special and len(rows):
                rows = rows[~metric.special(sample)[rows]]
            for row in rows[np.argsort(-values[rows], kind="stable")[:count]]:
                keep = heapq.heappushpop if len(best) == count else heapq.heappush
                keep(best, (float(values[row]), -number, -int(positions[row])))
    return [Hit(value, -number, -position) for value, number, position in sorted(best, reverse=True)]


def _upper_bound(metric: TokenMetric, entry: ShardEntry, skip_special: bool) -> float:
    """Of a shard's values. Its statistics give one, so most shards are never read."""
    if is_pair(metric.record) or (
        metric.channel is None and metric.record.width > 1 and not metric.record.sae
    ):
        return math.inf
    statistics = read_statistics(metric.split.output.folder, entry.shard.statistics_path(entry.xxh3_128))
    groups = [
        moments
        for (hook, group), moments in statistics.items()
        if hook == metric.hook and not (skip_special and group == "special")
    ]
    channels = slice(None) if metric.channel is None else [metric.channel]
    return max((float(moments.max[channels].max()) for moments in groups), default=-math.inf)


def shades(values: Mapping[int, float]) -> dict[int, float]:
    """From 0 for the smallest to 1 for the largest few, since one extreme would leave the rest pale."""
    if not values:
        return {}
    numbers = np.array(list(values.values()))
    low, high = numbers.min(), np.quantile(numbers, 0.97, method="lower")
    span = high - low or np.ptp(numbers) or 1.0
    return dict(zip(values, np.minimum((numbers - low) / span, 1).tolist(), strict=True))
