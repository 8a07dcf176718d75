"""`load`, and the Activations that it returns: all of the reader that is public."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info

from distcap.errors import DistcapError
from distcap.format.output.reader import Output
from distcap.job.quantities import counted
from distcap.read.arguments import (
    buffer_bytes,
    checked_index,
    checked_int,
    checked_max_norm,
    rank_and_world_size,
    reporting_out_of_memory,
)
from distcap.read.decoding import Normalize, RowDecoder, TopK, require_stackable, stacked
from distcap.read.hooks import NamedHooks, Stats, StoredHook, hooks_named, require_aligned
from distcap.read.joined import JoinedReader, JoinedSplit, require_same_samples
from distcap.read.losses import warn_of_diluted_means
from distcap.read.origins import Origin, origin_of, read_column
from distcap.read.rows import Skip
from distcap.read.sampler.batches import BatchOptions, BatchSampler, RowFilter
from distcap.read.sampler.measuring import covariances, decoders_for, row_filter
from distcap.read.sampler.ranks import current_worker, for_this_worker
from distcap.read.split import StoredSplit, describe_hooks, is_pair
from distcap.read.top import top_rows
from distcap.read.windows import WindowDataset
from distcap.storage.cache import open_cache

if TYPE_CHECKING:
    import pandas as pd

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]

_log = logging.getLogger(__name__)


def load(
    output: Locations | Mapping[str, Locations],
    split: str = "train",
    *,
    partial: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache: Location | None = None,
) -> "Activations":
    """Open an output by path or fsspec URL; a list of them, one after the other; or a dict, side by side.

    `partial` reads the finished shards of a job that is still running. `storage_options` are for fsspec.
    `cache` is a local folder that keeps the bytes which are fetched from remote storage.
    """
    named = dict(output) if isinstance(output, Mapping) else {"": output}
    lists: dict[str, Sequence[Any]] = {
        name: urls if isinstance(urls, list | tuple) else [urls] for name, urls in named.items()
    }
    if not lists or not all(urls and all(map(_is_location, urls)) for urls in lists.values()):
        raise DistcapError(
            "load takes an output's path or URL, a list of them, or a dict of them such as {'base': path}."
        )
    if isinstance(output, Mapping) and not all(isinstance(name, str) and name for name in output):
        raise DistcapError("load: each output in the dict needs a name, as in {'base': path}.")
    kept = None if cache is None else open_cache(cache)
    splits = {
        name: [
            StoredSplit(Output.open(os.fspath(url), storage_options, partial=partial, cache=kept), split)
            for url in urls
        ]
        for name, urls in lists.items()
    }
    if all(part.is_local for parts in splits.values() for part in parts):
        if storage_options:
            _log.warning("storage_options are ignored, since a local folder is not opened through fsspec")
        if kept:
            _log.warning("cache is ignored, since a local folder is read where it is")
    return Activations(splits)


def _is_location(url: object) -> bool:
    return isinstance(url, str | os.PathLike)


class Activations:
    """One split of an output, as a sequence of sequences. Made by `distcap.load`; see docs/reading.md."""

    def __init__(self, splits: Mapping[str, StoredSplit | Sequence[StoredSplit]]) -> None:
        joined = {
            name: JoinedSplit([parts] if isinstance(parts, StoredSplit) else parts)
            for name, parts in splits.items()
        }
        require_same_samples(joined)
        self._splits = list(joined.values())
        self._name = " + ".join(split.name for split in self._splits)
        self._hooks = {
            f"{prefix}/{name}" if prefix else name: StoredHook(split, name)
            for prefix, split in joined.items()
            for name in split.hooks
        }
        self._locators: dict[StoredHook, JoinedReader] = {}
        self._loaded_in_worker = get_worker_info() is not None
        for part in (part for split in self._splits for part in split.parts):
            warn_of_diluted_means(part)

    def __repr__(self) -> str:
        counts = f"{counted(len(self), 'sequence')}, {counted(len(self._hooks), 'hook')}"
        return f"<Activations {self._name} ({self._splits[0].split}): {counts}>"

    @property
    def hooks(self) -> dict[str, int]:
        """Each hook's width, by name."""
        return {name: hook.record.width for name, hook in self._hooks.items()}

    def __len__(self) -> int:
        return self._splits[0].sequences

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One sequence: `tokens`, `positions` and `mask` where they are stored, each hook's rows, and `docs`.

        A hook with positions of its own has them under `HOOK.positions`. A generated sequence has `response`.
        """
        sequence = checked_index(len(self), index, "sequence")
        places = {split: split.part_with(sequence) for split in self._splits}
        samples = {split: part.sample(number, list(part.hooks)) for split, (part, number) in places.items()}
        first = samples[self._splits[0]]
        item: dict[str, Any] = {
            name: torch.from_numpy(ids.astype(np.int64))
            for name, ids in (("tokens", first.tokens), ("positions", first.positions))
            if ids is not None
        }
        if (mask := next((s.mask for s in samples.values() if s.mask is not None), None)) is not None:
            item["mask"] = torch.from_numpy(mask.copy())
        for name, hook in self._hooks.items():
            record = places[hook.split][0].hooks[hook.name]
            if record.has_own_rows and (own := samples[hook.split].hook_positions.get(hook.name)) is not None:
                item[f"{name}.positions"] = torch.from_numpy(own.astype(np.int64))
            item[name] = RowDecoder(name, record)(
                [samples[hook.split].members[m].copy() for m in record.members]
            )
        return item | {k: v for k, v in first.json.items() if k in ("docs", "response") and k not in item}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def stats(self, hook: str, *, skip_special: bool = False) -> Stats:
        """Per-channel statistics, gathered at capture time: of all rows, or of the content rows."""
        return self._hook(hook).stats(skip_special)

    def batches(
        self,
        hooks: str | Sequence[str],
        batch_size: int = 4096,
        *,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        drop_last: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        normalize: Normalize | None = None,
        skip_special: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        start: int = 0,
        buffer: int | str = "2GB",
        with_rows: bool = False,
        skip_first: int = 0,
        max_norm: float | None = None,
        sparse: bool = False,
    ) -> Iterator[Any]:
        """`[batch_size, width]` tensors, or dicts of them for a list of hooks. Each row comes once an epoch.

        A range or glob of hooks gives `[batch_size, hooks, width]`. `start` counts this rank's batches
        through all epochs. `with_rows` yields (batch, row numbers). `max_norm` is in median norms.
        """
        names = [hooks] if isinstance(hooks, str) else list(dict.fromkeys(hooks))
        if not names:
            raise DistcapError(f"batches needs at least one hook. {describe_hooks(self._hooks)}")
        options = BatchOptions(
            checked_int("batch_size", batch_size, 1),
            checked_int("seed", seed, 0),
            shuffle,
            None if epochs is None else checked_int("epochs", epochs, 1),
            drop_last,
            *rank_and_world_size(rank, world_size),
            checked_int("start", start, 0),
            buffer_bytes(buffer),
        )
        max_norm = checked_max_norm(max_norm)
        if max_norm is not None:
            options.check_for_max_norm()
        named = {name: self._named(name) for name in names}
        wanted = list(dict.fromkeys(hook for found in named.values() for hook in found.hooks))
        skip = Skip(bool(skip_special), checked_int("skip_first", skip_first, 0))
        kept = row_filter(wanted, skip, max_norm)
        decoders = decoders_for(wanted, kept, dtype, device, normalize, sparse)
        stacked_bytes = 0
        for name, found in named.items():
            if found.is_stack:
                require_stackable(name, layers := [decoders[hook] for hook in found.hooks])
                stacked_bytes += sum(layer.tensor_row_bytes for layer in layers)

        def sampler() -> BatchSampler:
            own = for_this_worker(options, rank_is_given=rank is not None, loaded_here=self._loaded_in_worker)
            return BatchSampler(decoders, kept, own, stacked_bytes)

        def formatted(source: BatchSampler, made_in: tuple[int, int]) -> Iterator[Any]:
            # An iterator that has not begun may have been forked into a DataLoader's workers.
            for tensors, rows in source if made_in == current_worker() else sampler():
                by_hook = dict(zip(decoders, tensors, strict=True))
                by_name = {
                    name: stacked([by_hook[hook] for hook in layers]) if is_stack else by_hook[layers[0]]
                    for name, (layers, is_stack) in named.items()
                }
                batch = by_name[hooks] if isinstance(hooks, str) else by_name
                yield (batch, torch.from_numpy(rows)) if with_rows else batch

        return formatted(sampler(), current_worker())

    def windows(
        self,
        hook: str,
        parts: int = 4,
        *,
        transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | None = None,
        normalize: Normalize | None = None,
    ) -> Dataset[Any]:
        """A map-style dataset of `parts` windows of `rows // parts` rows from each sequence."""
        target = self._hook(hook)
        decoder = decoders_for([target], RowFilter(), dtype, normalize=normalize)[target]
        return WindowDataset(target, decoder, checked_int("parts", parts, 1), transform)

    def arrays(self, hook: str, *, skip_special: bool = False, sparse: bool = False) -> Any:
        """All of a hook's rows, in order, as one NumPy array: a probe's X.

        A range or glob of hooks gives `[rows, hooks, width]`. `sparse` gives values and indices.
        """
        hooks, is_stack = self._named(hook)
        require_aligned(hooks, skip_special)
        if skip_special and hooks[0].rows() and not hooks[0].rows(skip_special):
            _log.warning(
                "skip_special leaves no row of %r: all are of class tokens or other special ones", hook
            )
        decoders = decoders_for(hooks, RowFilter(), sparse=sparse)
        require_stackable(hook, list(decoders.values()))
        arrays: list[NDArray[Any]] = []
        with reporting_out_of_memory(f"all rows of {hook!r}", "Use batches."):
            for number, (target, decoder) in enumerate(decoders.items()):
                layer = _all_rows(target, decoder, skip_special)
                if not is_stack:
                    arrays = layer
                    break
                arrays = arrays or [np.empty((len(a), len(hooks), a.shape[1]), a.dtype) for a in layer]
                for stack, array in zip(arrays, layer, strict=True):
                    stack[:, number] = array
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def frame(self, hook: str | None = None, skip_special: bool = False) -> "pd.DataFrame":
        """A line for each row of `arrays`: its sequence, position, token, document and kept columns."""
        from distcap.read.frame import frame_of  # pandas is slow to import.

        return frame_of(self._hook_for_rows(hook), skip_special)

    def covariance(self, hook: str, skip_special: bool = False, max_rows: int | None = None) -> torch.Tensor:
        """`[width, width]`, dividing by the count: of all rows, or of a fixed sample of `max_rows`."""
        target = self._hook(hook)
        if is_pair(target.record):
            raise DistcapError(f"{hook!r} holds top-k log-probabilities, which have no covariance.")
        max_rows = None if max_rows is None else checked_int("max_rows", max_rows, 1)
        return covariances([target], RowFilter(Skip(skip_special)), max_rows)[target].result()[1].float()

    def top(self, hook: str, k: int, skip_special: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Each channel's highest values in falling order, and their rows for `locate`: `[width, k]` each."""
        return top_rows(self._hook(hook), checked_int("k", k, 1), skip_special)

    def column(self, name: str, *, hook: str | None = None, skip_special: bool = False) -> NDArray[Any]:
        """A kept column's value for each row, in the order of `arrays`: a probe's y."""
        split, stored_name = self._hook_for_rows(hook, by_sequence=not skip_special)
        return read_column(split, stored_name, name, skip_special)

    def locate(self, row: int, *, hook: str | None = None, context: int = 16) -> Origin:
        """A row's sequence, position, token, `context` tokens on either side, document and kept columns."""
        target = self._hook_for_rows(hook)
        if target not in self._locators:
            self._locators[target] = JoinedReader(target.split, [target.name])
        row = checked_index(target.rows(), row, "row")
        sequence, offset = self._locators[target].sequence_at(row)
        part, number = target.split.part_with(sequence)
        sample = part.sample(number, located=[target.name])
        return origin_of(part, target.name, sequence, sample, offset, checked_int("context", context, 0))

    def _hook(self, name: str) -> StoredHook:
        hooks, is_stack = self._named(name)
        if is_stack:
            raise DistcapError(
                f"{name!r} is a range or glob, which only arrays and batches take", remedy="Name one hook."
            )
        return hooks[0]

    def _named(self, name: str) -> NamedHooks:
        return hooks_named(name, self._hooks, self._name)

    def _hook_for_rows(self, name: str | None, *, by_sequence: bool = False) -> StoredHook:
        """One that stands for all those named. `by_sequence` is for a caller that needs no positions."""
        if name is not None:
            hooks = self._named(name).hooks
            require_aligned(hooks, skip_special=False)
        else:
            hooks = list(self._hooks.values())
            if len({hook.rows() for hook in hooks}) != 1:
                problem = "The hooks differ in their number of rows: pass hook=NAME. " if hooks else ""
                raise DistcapError(problem + describe_hooks(self._hooks))
        selections = {hook.selections for hook in hooks}
        has_one_each = all(rows.is_one_row for of_parts in selections for rows in of_parts)
        # Two positions of a packed sequence may lie in different documents.
        plans = (part.manifest.tokens for hook in hooks for part in hook.split.parts)
        is_packed = any(plan is not None and plan.mode == "pack" for plan in plans)
        if len(selections) > 1 and not (by_sequence and has_one_each and not is_packed):
            raise DistcapError(
                "The hooks differ in their positions: pass hook=NAME, with one name. "
                + describe_hooks(self._hooks)
            )
        return hooks[0]


def _all_rows(hook: StoredHook, decoder: RowDecoder, skip_special: bool) -> list[NDArray[Any]]:
    reader = JoinedReader(hook.split, [hook.name], Skip(skip_special))
    encoded = reader.allocate(hook.rows(skip_special))
    rows = np.arange(hook.rows(skip_special))
    reader.read(reader.stored_rows(rows) if skip_special else rows, encoded)
    decoded = decoder(list(encoded.values()))
    return [part.numpy() for part in (decoded if isinstance(decoded, TopK) else [decoded])]
