"""The hooks that a reader names: one, or a stack by a range or glob; and their stored statistics."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch

from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord
from distcap.format.records import REPAIR, DamageError
from distcap.format.row_selection import RowSelection
from distcap.format.shard.statistics import STATISTICS_PATH, Moments, summarised
from distcap.job.site_names import LayerSpan, layer_spans, names_several
from distcap.read.joined import JoinedSplit
from distcap.read.losses import scored_moments
from distcap.read.rows import Skip, require_same_positions, unaligned
from distcap.read.split import StoredSplit, describe_hooks, is_pair, unknown_hook

_PER_CHANNEL = ("mean", "std", "min", "max", "share_positive")


@dataclass(frozen=True)
class Stats:
    """Of a hook's stored rows. The tensors are float32 `[width]`."""

    count: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor
    share_positive: torch.Tensor
    mean_norm: float


class StoredHook(NamedTuple):
    split: JoinedSplit
    name: str
    """As it is stored."""

    @property
    def record(self) -> HookRecord:
        return self.split.hooks[self.name]

    def rows(self, skip_special: bool = False) -> int:
        return self.split.rows(self.name, skip_special)

    @property
    def selections(self) -> tuple[RowSelection, ...]:
        return tuple(part.selection(self.name) for part in self.split.parts)

    def peak(self, skip_special: bool) -> float:
        return max(part.peak(self.name, skip_special) for part in self.split.parts)

    def moments(self, skip_special: bool) -> Moments:
        if is_pair(self.record):
            raise DistcapError(f"{self.name!r} holds top-k log-probabilities, which have no statistics.")
        parts = [part for part in self.split.parts if part.rows(self.name, skip_special)]
        if not parts:
            kind = "content rows" if skip_special else "rows"
            raise DistcapError(
                f"{self.split.name} has no {kind} of {self.name!r}, and so no statistics of them."
            )
        measure = scored_moments if self.record.is_loss else _stored_moments
        if not (found := [moments for part in parts if (moments := measure(part, self.name, skip_special))]):
            raise DistcapError(
                f"{self.split.name} has {self.name!r} only at position 0, which nothing predicts."
            )
        return functools.reduce(operator.add, found)

    def stats(self, skip_special: bool) -> Stats:
        fields = summarised(self.moments(skip_special))
        mean, std, low, high, positive = (torch.from_numpy(fields[name]).float() for name in _PER_CHANNEL)
        return Stats(fields["count"], mean, std, low, high, positive, fields["mean_norm"])


def _stored_moments(split: StoredSplit, hook: str, skip_special: bool) -> Moments:
    """The archive holds summaries, which are turned back into sums so that outputs can be added."""
    fields = split.output.statistics(split.split, hook, "content" if skip_special else "all")
    try:
        count = int(fields["count"])
        channels: list[Any] = [fields[name].astype(np.float64) for name in _PER_CHANNEL]
        shapes = {array.shape for array in channels}
        if count == split.rows(hook, skip_special) and shapes == {(split.hooks[hook].width,)}:
            mean, std, low, high, share = channels
            positive = np.rint(share * count).astype(np.int64)
            return Moments(
                count, mean, std**2 * count, low, high, positive, float(fields["mean_norm"]) * count
            )
    except (KeyError, TypeError, ValueError):
        pass
    where = split.output.folder.where(STATISTICS_PATH)
    raise DamageError(f"{where} does not fit the manifest's {hook!r}. {REPAIR}")


def require_aligned(hooks: Sequence[StoredHook], skip_special: bool) -> None:
    first = hooks[0]
    for other in hooks[1:]:
        for ours, theirs in zip(first.split.parts, other.split.parts, strict=True):
            require_same_positions((ours, first.name), (theirs, other.name), Skip(skip_special))
        if other.rows() != first.rows():
            raise unaligned(first.name, other.name)
        if other.rows(skip_special) != first.rows(skip_special):
            raise DistcapError(
                f"{first.split.name} and {other.split.name} differ in which tokens are special, so "
                "skip_special would not keep their rows aligned. Leave it out."
            )


class NamedHooks(NamedTuple):
    """What one name stands for."""

    hooks: list[StoredHook]
    is_stack: bool
    """A range or glob gives an axis of hooks, also where it matches only one."""


def hooks_named(asked: object, hooks: Mapping[str, StoredHook], output: str) -> NamedHooks:
    if not isinstance(asked, str):
        raise unknown_hook(output, asked, hooks)
    if asked in hooks:
        return NamedHooks([hooks[asked]], False)
    site, _, layers = asked.rpartition(".")
    if layers != "*" and names_several(layers) and (spans := layer_spans(layers)):
        matches = _in_layers(asked, site, spans, hooks, output)
    else:
        matches = [hook for name, hook in hooks.items() if fnmatchcase(name, asked)]
    if not matches:
        raise unknown_hook(output, asked, hooks)
    # Outputs side by side stay in the order that they were given in.
    matches.sort(key=lambda hook: [int(number) for number in re.findall(r"\d+", hook.name)])
    return NamedHooks(matches, True)


def _in_layers(
    asked: str, site: str, spans: list[LayerSpan], hooks: Mapping[str, StoredHook], output: str
) -> list[StoredHook]:
    if any(span.is_backwards for span in spans):
        raise DistcapError(f"{asked!r} names no layer", remedy="Write the lower one first.")
    if min(map(min, spans)) < 0:
        raise DistcapError(
            f"{asked!r} counts from the last block, and an output does not say how many the model has",
            remedy=f"Write the layers' numbers. {describe_hooks(hooks)}",
        )
    found: dict[str, StoredHook] = {}
    for layer in (layer for first, last in spans for layer in range(first, last + 1)):
        if not (names := [name for name in hooks if fnmatchcase(name, f"{site}.{layer}")]):
            raise unknown_hook(output, f"{site}.{layer}", hooks)
        found |= {name: hooks[name] for name in names}
    return list(found.values())
