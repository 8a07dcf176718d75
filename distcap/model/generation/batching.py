"""Groups a shard's prompts into the batches that generate together, by a rule and never by free memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distcap.model.capture.hooked_model import HookedModel
from distcap.model.loading.meta_model import DTYPES
from distcap.model.sites.points import Point

_CPU_SEQUENCES, _GPU_SEQUENCES = 64, 512
_CPU_BYTES = 1_000_000_000
_LOGIT_BYTES = 4 * 4
"""For each id of the vocabulary: sampling holds four float32 copies."""
_MOST_PADDING = 0.5


class Capacity(NamedTuple):
    sequences: int
    tokens: int
    """In the cache, with padding and the longest responses."""
    pads: bool
    alone_beyond: int = 0
    """If set, a sequence that may grow longer than this has a batch to itself."""


def prompt_batches(prompts: Sequence[int], new_tokens: int, capacity: Capacity) -> Iterator[list[int]]:
    """From the prompts' lengths. Longest first, so that a lack of memory shows early."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(prompts)), key=lambda index: -prompts[index]):
        tokens += prompts[index] + new_tokens
        if batch:
            longest = prompts[batch[0]] + new_tokens
            cached = (len(batch) + 1) * longest
            fits = len(batch) < capacity.sequences and cached <= capacity.tokens
            alike = cached - tokens <= (_MOST_PADDING * cached if capacity.pads else 0)
            if not (fits and alike) or 0 < capacity.alone_beyond < longest:
                yield batch
                batch, tokens = [], prompts[index] + new_tokens
        batch.append(index)
    if batch:
        yield batch


def capacity_of(hooked: HookedModel, gpu_room: int | None, *, pads: bool, alone_beyond: int) -> Capacity:
    """`gpu_room` is a GPU's whole memory less the weights. Half of that is for a pass over prompts."""
    structure = hooked.structure
    assert structure is not None and structure.head is not None
    room, sequences = (_CPU_BYTES, _CPU_SEQUENCES) if gpu_room is None else (gpu_room // 2, _GPU_SEQUENCES)
    for_logits, for_cache = room // 4, room * 3 // 4
    sequences = min(sequences, hooked.batch_tokens, for_logits // (_LOGIT_BYTES * structure.head.vocabulary))
    channels = sum(
        structure.width(point if isinstance(point := block.sites[site], Point) else block.entry) or 0
        for block in structure.blocks
        for site in ("attn_k", "attn_v")
    )
    token_bytes = max(channels, 1) * DTYPES[hooked.plan.dtype].itemsize
    return Capacity(max(sequences, 1), for_cache // token_bytes, pads, alone_beyond)
