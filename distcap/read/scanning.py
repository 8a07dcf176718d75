"""Goes through shards from first sample to last, reading a little ahead, as exports and views do."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.store.background import map_ahead
from distcap.store.hooks import HookRecord, decode
from distcap.store.manifest import Manifest
from distcap.store.names import JSON_MEMBER, TOKENS_MEMBER
from distcap.store.output import Output, StoredSample
from distcap.store.receipt import Receipt, ShardEntry

RUN_BYTES = 4_000_000
_RUN_SAMPLES = 256


def scan(
    output: Output, entries: Iterable[ShardEntry], hooks: Sequence[str]
) -> Iterator[tuple[ShardEntry, StoredSample]]:
    wanted = {JSON_MEMBER, TOKENS_MEMBER, *(name for h in hooks for name in output.manifest.hooks[h].members)}

    def runs() -> Iterator[tuple[Receipt, range]]:
        for receipt in map(output.receipt, entries):
            count = receipt.shard.sequences
            size = sum(sum(index.sizes) for name, index in receipt.members.items() if name in wanted)
            step = max(1, min(_RUN_SAMPLES, RUN_BYTES * count // max(size, 1)))
            for first in range(0, count, step):
                yield receipt, range(first, min(first + step, count))

    def read(run: tuple[Receipt, range]) -> list[tuple[ShardEntry, StoredSample]]:
        receipt, places = run
        return [(receipt.shard, s) for s in output.samples(receipt.shard, hooks, places, receipt)]

    for samples in map_ahead(read, runs(), min(output.folder.requests_at_once, 8)):
        yield from samples


def row_counts(receipt: Receipt, hook: HookRecord) -> NDArray[np.int64]:
    """Of each sample in a shard."""
    return np.array(receipt.members[hook.members[0]].sizes, np.int64) // hook.layout[0].row_bytes


def is_pair(hook: HookRecord) -> bool:
    """Logits stay values and indices: a zero in place of the others would be a likely token."""
    return hook.site == "logits"


def stores_positions(manifest: Manifest) -> bool:
    return manifest.tokens is not None and manifest.positions not in ("all", "mean")


def dense_rows(hook: HookRecord, sample: StoredSample) -> NDArray[Any]:
    return decode(hook, [sample.members[name] for name in hook.members])
