"""Cuts a lane into shards. A sample's size follows from its input, so the model need not run."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distcap.format.names import JSON_MEMBER
from distcap.format.plan.data_plan import MediaPlan
from distcap.format.plan.job_plan import ShardLimits
from distcap.format.plan.selections import Selections
from distcap.format.shard import tar
from distcap.format.shard.sample import Sample
from distcap.format.shard.writer import sample_json

# About a minute of a mid-sized model on a GPU, which is what a kill can cost where rows are few.
_MOST_TOKENS = 2**21
_FEWEST_TOKENS = 2**11
_MOST_SEQUENCES = 2**15
_TOKENISING_IS_CHEAPER = 16
_DECODED_BYTES = 2**27
_RESPONSES_AT_ONCE = 128
"""A batch never spans shards, and generating is slow in small batches."""


def shard_limits(size: int, job_tokens: int, *, has_model: bool, new_tokens: int = 0) -> ShardLimits:
    """Shards grow with the root of the job, as does their number: 31 for 1M tokens, 1,000 for 1B."""
    fewest = max(_FEWEST_TOKENS, _RESPONSES_AT_ONCE * new_tokens)
    tokens = min(max(32 * math.isqrt(job_tokens), fewest), _MOST_TOKENS)
    return ShardLimits(
        bytes=size, tokens=tokens if has_model else tokens * _TOKENISING_IS_CHEAPER, sequences=_MOST_SEQUENCES
    )


def within_memory(limits: ShardLimits, media: MediaPlan | None) -> ShardLimits:
    """A shard's images or clips wait in memory once they are decoded, and several shards are under way."""
    if media is None:
        return limits
    count = max(1, _DECODED_BYTES // max(1, media.input_bytes))
    if media.rate and not media.window:
        return limits.model_copy(update={"tokens": min(limits.tokens, count * media.length)})
    return limits.model_copy(update={"sequences": min(limits.sequences, count)})


class SampleSizes:
    """The bytes that samples take in a tar. Exact for tokens; arrays count as the first one did."""

    def __init__(self, selections: Selections) -> None:
        self._selections = selections
        self._of_rows = functools.lru_cache(maxsize=None)(self._hook_bytes)

    def of(self, sample: Sample) -> int:
        size = tar.stored_bytes(JSON_MEMBER, len(sample_json(sample)))
        size += sum(map(self._of_rows, itertools.count(), self._selections.counts(sample)))
        vectors = self._selections.members(sample)
        return size + sum(_array_bytes(name, vector.nbytes) for name, vector in vectors.items())

    def cost(self, sample: Sample) -> int:
        """A shard's inputs wait in memory, and an array can be larger than what is stored of it."""
        return max(self.of(sample), sample.input.nbytes)

    def _hook_bytes(self, group: int, rows: int) -> int:
        hooks = (self._selections.hooks[name] for name in self._selections.alike[group][1])
        return sum(_array_bytes(m.name, rows * m.row_bytes) for hook in hooks for m in hook.layout)


def _array_bytes(member: str, data_bytes: int) -> int:
    return tar.stored_bytes(member, tar.NPY_HEADER_BYTES + data_bytes)


class ShardSamples(NamedTuple):
    samples: list[Sample]
    bytes: int


def cut_shards(
    samples: Iterable[Sample], cost_of: Callable[[Sample], int], limits: ShardLimits
) -> Iterator[ShardSamples]:
    """Cuts depend on nothing before a shard's first sample, so a lane can be opened at any of them."""
    held: list[Sample] = []
    size, tokens = len(tar.END_OF_ARCHIVE), 0
    for sample in samples:
        cost, length = cost_of(sample), sample.length
        if held and (
            size + cost > limits.bytes or tokens + length > limits.tokens or len(held) == limits.sequences
        ):
            yield ShardSamples(held, size)
            held, size, tokens = [], len(tar.END_OF_ARCHIVE), 0
        held.append(sample)
        size += cost
        tokens += length
    if held:
        yield ShardSamples(held, size)
