"""Deals a shard's samples into batches. It depends on nothing but the samples and the limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WINDOW_BYTES = 512_000_000
"""The writer holds back samples that come early, so sorting stays within this many captured bytes."""
MOST_PADDING = 0.04


class Size(NamedTuple):
    tokens: int
    captured_bytes: int
    kind: str = ""
    """Only samples of one kind share a batch."""


@dataclass(frozen=True)
class Limits:
    tokens: int
    """A batch's, padding included. A batch holds at least one sample."""
    captured_bytes: int
    padding: float = MOST_PADDING
    """The share of a batch's positions."""


def batches(sizes: Sequence[Size], limits: Limits) -> Iterator[list[int]]:
    for window in _windows(sizes):
        # Longest first, so that a lack of memory shows early. Equal lengths keep their order.
        order = sorted(window, key=lambda index: (-sizes[index].tokens, sizes[index].kind))
        batch: list[int] = []
        tokens = captured = 0
        for index in order:
            size = sizes[index]
            tokens, captured = tokens + size.tokens, captured + size.captured_bytes
            if batch and not _fits(sizes[batch[0]], size, len(batch) + 1, tokens, captured, limits):
                yield batch
                batch, tokens, captured = [], size.tokens, size.captured_bytes
            batch.append(index)
        yield batch


def _fits(longest: Size, new: Size, samples: int, tokens: int, captured: int, limits: Limits) -> bool:
    computed = samples * longest.tokens
    within = computed <= limits.tokens and captured <= limits.captured_bytes
    return within and new.kind == longest.kind and computed - tokens <= limits.padding * computed


def _windows(sizes: Sequence[Size]) -> Iterator[range]:
    start = held = 0
    for index, size in enumerate(sizes):
        held += size.captured_bytes
        if held > WINDOW_BYTES and index > start:
            yield range(start, index)
            start, held = index, size.captured_bytes
    if sizes:
        yield range(start, len(sizes))


def cpu_batch_tokens(widest: int, threads: int) -> int:
    """Enough to reuse each weight well, and so few that a layer's activations stay in the cache."""
    return _power_of_two(6 * 2**20 // widest, 1024, 4096) * _power_of_two(threads // 4, 1, 8)


def gpu_batch_tokens(widest: int, itemsize: int, room: int) -> int:
    """`room` is the GPU's whole memory less the weights: free memory would differ between reruns."""
    token_bytes = 16 * widest * itemsize  # A block's live activations, with a float32 copy for statistics.
    return _power_of_two(room // 2 // token_bytes, 512, 32768)


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
