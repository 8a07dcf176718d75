"""The report's view of an SAE's latents: how often each fires, and where a few fire most strongly."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcap.format.output.reader import StoredSample
from distcap.inspection.summary import SAMPLED_BYTES, SAMPLED_SHARDS, HookSummary, spread
from distcap.inspection.token_texts import TokenDecoder
from distcap.inspection.values import CONTEXT_AFTER, CONTEXT_BEFORE, Hit, TokenMetric
from distcap.read.split import StoredSplit
from distcap.storage.background import map_ahead

SHOWN_HOOKS = 3
SHOWN_LATENTS = 4
SHOWN_CONTEXTS = 5
SEARCHED_SEQUENCES = 8192

ShadedToken = tuple[str, float | None, float]
"""Its text, its value if it has one, and its shade from 0 to 1."""


class TopContexts(NamedTuple):
    latent: int
    rate: float
    contexts: list[tuple[Hit, list[ShadedToken]]]


class ShownLatents(NamedTuple):
    hook: str
    searched: int
    """The sequences that the contexts were chosen from."""
    latents: list[TopContexts]


def shown_latents(
    split: StoredSplit, hooks: Sequence[HookSummary], decode: TokenDecoder
) -> list[ShownLatents]:
    shown = []
    for hook in spread(hooks, SHOWN_HOOKS):
        rates = hook.share_positive
        metrics = {latent: TokenMetric(split, hook.name, latent) for latent in _typical(rates)}
        searched, hits = _search(split, hook.name, metrics)
        latents = [
            TopContexts(
                latent,
                float(rates[latent]),
                [(hit, _context(metrics[latent], hit, best[0].value, decode)) for hit in best],
            )
            for latent, best in hits.items()
            if best
        ]
        shown.append(ShownLatents(hook.name, searched, latents))
    return shown


def _typical(rates: NDArray[np.float64]) -> list[int]:
    """From all parts of the range of rates, but for the rarest quarter, which a search would seldom find."""
    living = np.argsort(-rates, kind="stable")[: np.count_nonzero(rates)].tolist()
    return spread(living[: len(living) - len(living) // 4], SHOWN_LATENTS)


def _search(
    split: StoredSplit, hook: str, metrics: dict[int, TokenMetric]
) -> tuple[int, dict[int, list[Hit]]]:
    """One hit a sequence at most, so that the contexts differ."""
    found: dict[int, list[Hit]] = {latent: [] for latent in metrics}
    searched = 0
    for number, sample in _searched_samples(split, hook):
        searched += 1
        special = TokenMetric(split, hook).special(sample)
        for latent, metric in metrics.items():
            values, positions = metric.values(sample), metric.positions(sample)
            values[special] = 0
            if values.any():
                found[latent].append(Hit(float(values.max()), number, int(positions[values.argmax()])))
    return searched, {
        latent: heapq.nlargest(SHOWN_CONTEXTS, hits, key=lambda hit: hit.value)
        for latent, hits in found.items()
    }


def _searched_samples(split: StoredSplit, hook: str) -> Iterator[tuple[int, StoredSample]]:
    """All of a small split, and of a large one some from all its parts."""
    size = max(1, split.rows(hook) * split.row_bytes([hook]))
    most = max(1, min(SEARCHED_SEQUENCES, SAMPLED_BYTES * split.sequences // size))
    if split.sequences <= most:
        yield from enumerate(sample for _, sample in split.scan([hook], split.entries))
        return
    shards = spread(range(len(split.entries)), min(most, SAMPLED_SHARDS))

    def read(shard: int) -> list[tuple[int, StoredSample]]:
        entry, first = split.entries[shard], int(split.sequence_starts[shard])
        indices = spread(range(entry.sequences), most // len(shards))
        samples = split.output.samples(entry, [hook], indices)
        return [(first + index, sample) for index, sample in zip(indices, samples, strict=True)]

    for samples in map_ahead(read, shards, min(split.output.folder.requests_at_once, 4)):
        yield from samples


def _context(metric: TokenMetric, hit: Hit, largest: float, decode: TokenDecoder) -> list[ShadedToken]:
    sample = metric.split.sample(hit.number, [metric.hook])
    if sample.tokens is None:
        return [(metric.origin(sample, hit.position), None, 0.0)]
    first = max(0, hit.position - CONTEXT_BEFORE)
    texts = decode(sample.tokens[first : first + CONTEXT_BEFORE + 1 + CONTEXT_AFTER].tolist())
    values = {} if metric.split.is_pooled(metric.hook) else metric.by_token(sample)
    return [
        (text.replace("\n", "\\n"), values.get(at) or None, min(values.get(at, 0) / largest, 1))
        for at, text in enumerate(texts, first)
    ]
