"""Statistics of `loss`, `base_loss` and `kl`, without the 0 that stands at position 0."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.format.output.reader import StoredSample
from distcap.format.shard.receipt import ShardEntry
from distcap.format.shard.sample import Sample
from distcap.format.shard.statistics import Moments, Statistics, combined
from distcap.read.split import StoredSplit, dense_rows
from distcap.storage.background import map_ahead

_log = logging.getLogger(__name__)


def warn_of_diluted_means(split: StoredSplit) -> None:
    for name, hook in split.hooks.items():
        if hook.is_loss and split.is_pooled(name) and not hook.skips_first:
            _log.warning(
                "%s: an earlier distcap averaged position 0's placeholder into %r, so the row of a sequence "
                "that starts with no special token is too low. `stats` corrects for that; for right rows, "
                "run the job again into a new output.",
                split.name,
                name,
            )


def scored_moments(split: StoredSplit, name: str, skip_special: bool) -> Moments | None:
    """From the rows, since the stored statistics hold the placeholders. None if there are only those."""
    output = split.output

    def of_shard(entry: ShardEntry) -> Statistics:
        receipt = output.receipt(entry)
        parts = [_scored(split, name, sample) for sample in output.samples(entry, [name], receipt=receipt)]
        rows, scored = map(np.concatenate, zip(*parts, strict=True))
        if skip_special:
            scored[receipt.special_rows_of(name)] = False
        return {(name, "content"): Moments.of(rows[scored])} if scored.any() else {}

    shards = map_ahead(of_shard, split.entries, min(output.folder.requests_at_once, 8))
    return combined(shards).get((name, "content"))


def _scored(split: StoredSplit, name: str, sample: StoredSample) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A sample's rows, and which of them are of tokens that were predicted."""
    hook, manifest = split.hooks[name], split.manifest
    rows = dense_rows(hook, sample)
    if not split.is_pooled(name):
        return rows, sample.positions_of(name, len(rows)) > 0
    assert manifest.tokens is not None and sample.tokens is not None
    special = np.isin(sample.tokens, manifest.tokens.special_ids)
    chosen = split.selection(name).choose(Sample(sample.ordinal, sample.tokens, sample.json, special))
    scored = int((chosen > 0).sum())
    if not hook.skips_first:
        rows = rows * (len(chosen) / max(scored, 1))
    return rows, np.array([scored > 0])
