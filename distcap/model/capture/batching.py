"""Groups a shard's samples into batches. It depends on nothing but the samples and the limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

WINDOW_BYTES = 512_000_000
"""The writer holds back samples that come early, so sorting stays within this many captured bytes."""
CPU_PADDING, GPU_PADDING = 0.04, 0.25

_BATCHES_A_WINDOW = 4
_USUAL_BYTES, _MOST_BYTES = 256_000_000, 2_000_000_000
_FULL_BATCH_ROWS = 4096
_MOST_REPEATS = 16
"""Attention on a GPU copies a shared prefix's keys for each sequence, so sharing saves this much at most."""
_WORTH_SORTING = 0.05


class Size(NamedTuple):
    tokens: int
    captured_bytes: int
    kind: str = ""
    """Only samples of one kind share a batch."""
    prefix_key: NDArray[Any] | None = None
    """Its tokens, where sequences may share a prefix."""


@dataclass(frozen=True)
class Limits:
    tokens: int
    """Those that a batch computes, padding included. A batch holds at least one sample."""
    captured_bytes: int
    padding: float | None = CPU_PADDING
    """The fraction of a batch's positions. None where sequences are laid end to end."""
    round_up_to: int = 0
    """Lengths up to this are padded to one of eight in each doubling, since a GPU tunes for each shape."""

    def padded_length(self, longest: int) -> int:
        step = 1 << max(longest.bit_length() - 4, 0)
        return max(longest, min(-(-longest // step) * step, self.round_up_to))


def shared_length(before: NDArray[Any], key: NDArray[Any]) -> int:
    """The tokens that a sequence takes from the one before it. Very few would not repay copying the keys."""
    most = min(len(before), len(key))
    differs = before[:most] != key[:most]
    common = int(differs.argmax()) if differs.any() else most
    return common if common >= min(32, len(key) / 8) else 0


def batches(sizes: Sequence[Size], limits: Limits) -> Iterator[list[int]]:
    windows = _windows(sizes, max(WINDOW_BYTES, _BATCHES_A_WINDOW * limits.captured_bytes))
    if limits.padding is None:
        yield from _unpadded([i for window in windows for i in _by_prefix(window, sizes)], sizes, limits)
        return
    for window in windows:
        # Longest first, so that a lack of memory shows early. Equal lengths keep their order.
        yield from _padded(sorted(window, key=lambda i: (-sizes[i].tokens, sizes[i].kind)), sizes, limits)


def _padded(order: list[int], sizes: Sequence[Size], limits: Limits) -> Iterator[list[int]]:
    batch: list[int] = []
    tokens = captured = 0
    for index in order:
        size = sizes[index]
        tokens, captured = tokens + size.tokens, captured + size.captured_bytes
        if batch:
            longest = sizes[batch[0]]
            computed = (len(batch) + 1) * limits.padded_length(longest.tokens)
            fits = computed <= limits.tokens and captured <= limits.captured_bytes
            if not (
                fits and size.kind == longest.kind and computed - tokens <= (limits.padding or 0) * computed
            ):
                yield batch
                batch, tokens, captured = [], size.tokens, size.captured_bytes
        batch.append(index)
    yield batch


def _unpadded(order: list[int], sizes: Sequence[Size], limits: Limits) -> Iterator[list[int]]:
    batch: list[int] = []
    computed = tokens = captured = 0
    for index in order:
        size = sizes[index]
        computed += size.tokens - (_shared(sizes[batch[-1]], size) if batch else 0)
        tokens, captured = tokens + size.tokens, captured + size.captured_bytes
        fits = max(computed, tokens / _MOST_REPEATS) <= limits.tokens and captured <= limits.captured_bytes
        if batch and not (fits and size.kind == sizes[batch[0]].kind):
            yield batch
            batch, computed, tokens, captured = [], size.tokens, size.tokens, size.captured_bytes
        batch.append(index)
    if batch:
        yield batch


def _shared(before: Size, size: Size) -> int:
    if before.prefix_key is None or size.prefix_key is None:
        return 0
    return shared_length(before.prefix_key, size.prefix_key)


def _by_prefix(window: range, sizes: Sequence[Size]) -> list[int]:
    """Like sequences side by side if that saves work. Otherwise in order, which the writer prefers."""

    def spelling(index: int) -> tuple[str, bytes]:
        size = sizes[index]
        return size.kind, b"" if size.prefix_key is None else size.prefix_key.tobytes()

    order = sorted(window, key=spelling)
    saved = sum(_shared(sizes[before], sizes[index]) for before, index in pairwise(order))
    if saved >= _WORTH_SORTING * sum(sizes[index].tokens for index in window):
        return order
    return sorted(window, key=lambda index: sizes[index].kind)


def _windows(sizes: Sequence[Size], most: int) -> Iterator[range]:
    start = held = 0
    for index, size in enumerate(sizes):
        held += size.captured_bytes
        if held > most and index > start:
            yield range(start, index)
            start, held = index, size.captured_bytes
    if sizes:
        yield range(start, len(sizes))


def batch_bytes(row_bytes: int) -> int:
    """What a batch may capture: small where rows are, but never so little that the device idles."""
    return max(_USUAL_BYTES, min(_FULL_BATCH_ROWS * row_bytes, _MOST_BYTES))


def cpu_batch_tokens(widest: int, row_bytes: int, threads: int) -> int:
    """Enough to reuse each weight well, and so few that a layer's activations take little memory."""
    # Where a token's stored rows outweigh its activations, a small batch saves little and repeats our work.
    tokens = _FULL_BATCH_ROWS if row_bytes >= 16 * widest else _power_of_two(2**21 // widest, 1024, 4096)
    return tokens * _power_of_two(threads // 4, 1, 8)


def gpu_batch_tokens(widest: int, itemsize: int, room: int) -> int:
    """`room` is the GPU's whole memory less the weights: free memory would differ between reruns."""
    token_bytes = 16 * widest * itemsize  # A block's live activations. The other half is for encoding.
    return _power_of_two(room // 2 // token_bytes, 512, 32768)


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
