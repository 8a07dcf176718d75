"""`load`, and the Activations that it returns: all of the reader that is public."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from distcap.errors import DistcapError
from distcap.format.output.reader import Output
from distcap.job.fingerprint import differences
from distcap.job.quantities import counted
from distcap.read.arguments import (
    buffer_bytes,
    checked_index,
    checked_int,
    rank_and_world_size,
    reporting_out_of_memory,
)
from distcap.read.decoding import Decoded, Normalize, RowDecoder, Stats, StoredHook, TopK
from distcap.read.losses import warn_of_diluted_means
from distcap.read.origins import Origin, origin_of, read_column
from distcap.read.rows import RowReader
from distcap.read.sampler.batches import BatchOptions, BatchSampler
from distcap.read.split import StoredSplit, describe_hooks, unknown_hook

Location = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def load(
    output: Location | Mapping[str, Location],
    split: str = "train",
    *,
    partial: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> "Activations":
    """Open an output by path or fsspec URL, or several over the same tokens by name, side by side.

    `partial` reads the finished shards of a job that is still running. `storage_options` are for fsspec.
    """
    locations = dict(output) if isinstance(output, Mapping) else {"": output}
    if not locations or not all(isinstance(url, str | os.PathLike) for url in locations.values()):
        raise DistcapError("load takes an output's path or URL, or a dict of them such as {'base': path}.")
    if isinstance(output, Mapping) and not all(isinstance(name, str) and name for name in output):
        raise DistcapError("load: each output in the dict needs a name, as in {'base': path}.")
    splits = {
        name: StoredSplit(Output.open(os.fspath(url), storage_options, partial=partial), split)
        for name, url in locations.items()
    }
    if storage_options and all(stored.is_local for stored in splits.values()):
        _log.warning("storage_options are ignored, since a local folder is not opened through fsspec")
    _require_same_samples(splits)
    return Activations(splits)


class Activations:
    """One split of an output, as a sequence of sequences. Made by `distcap.load`; see docs/reading.md."""

    def __init__(self, splits: Mapping[str, StoredSplit]) -> None:
        self._splits = list(splits.values())
        self._name = " + ".join(split.name for split in self._splits)
        self._hooks = {
            f"{prefix}/{name}" if prefix else name: StoredHook(split, name)
            for prefix, split in splits.items()
            for name in split.hooks
        }
        self._locators: dict[StoredHook, RowReader] = {}
        for split in self._splits:
            warn_of_diluted_means(split)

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
        """One sequence: `tokens` and `positions` where they are stored, each hook's rows, and `docs`."""
        sequence = checked_index(len(self), index, "sequence")
        samples = {split: split.sample(sequence, list(split.hooks)) for split in self._splits}
        first = samples[self._splits[0]]
        item: dict[str, Any] = {
            name: torch.from_numpy(ids.astype(np.int64))
            for name, ids in (("tokens", first.tokens), ("positions", first.positions))
            if ids is not None
        }
        for name, hook in self._hooks.items():
            item[name] = RowDecoder(hook)(
                [samples[hook.split].members[m].copy() for m in hook.record.members]
            )
        return item | {"docs": first.json["docs"]}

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
    ) -> Iterator[Any]:
        """`[batch_size, width]` tensors, or dicts of them for a list of hooks. Each row comes once an epoch.

        `start` counts this rank's batches through all epochs. `with_rows` yields (batch, row numbers).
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
            skip_special,
            *rank_and_world_size(rank, world_size),
            checked_int("start", start, 0),
            buffer_bytes(buffer),
        )
        decoders = [RowDecoder(self._hook(name), dtype, device, normalize, skip_special) for name in names]
        source = BatchSampler(decoders, options)

        def formatted() -> Iterator[Any]:
            for tensors, rows in source:
                batch = tensors[0] if isinstance(hooks, str) else dict(zip(names, tensors, strict=True))
                yield (batch, torch.from_numpy(rows)) if with_rows else batch

        return formatted()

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
        decoder = RowDecoder(self._hook(hook), dtype, normalize=normalize)
        return WindowDataset(decoder, checked_int("parts", parts, 1), transform)

    def arrays(self, hook: str, *, skip_special: bool = False) -> Any:
        """All of a hook's rows, in order, as one NumPy array: a probe's X."""
        decoder = RowDecoder(self._hook(hook))
        split, name = decoder.hook
        reader = RowReader(split, [name])
        with reporting_out_of_memory(f"all rows of {hook!r}", "Use batches."):
            encoded = reader.allocate(split.rows(name, skip_special))
            rows = np.arange(split.rows(name, skip_special))
            reader.read(reader.stored_rows(rows) if skip_special else rows, encoded)
            decoded = decoder(list(encoded.values()))
        return tuple(part.numpy() for part in decoded) if isinstance(decoded, TopK) else decoded.numpy()

    def column(self, name: str, *, hook: str | None = None, skip_special: bool = False) -> NDArray[Any]:
        """A kept column's value for each row, in the order of `arrays`: a probe's y."""
        split, stored_name = self._hook_for_rows(hook)
        return read_column(split, stored_name, name, skip_special)

    def locate(self, row: int, *, hook: str | None = None, context: int = 16) -> Origin:
        """A row's sequence, position, token, `context` tokens on either side, document and kept columns."""
        target = self._hook_for_rows(hook)
        if target not in self._locators:
            self._locators[target] = RowReader(target.split, [target.name])
        row = checked_index(target.split.rows(target.name), row, "row")
        sequence, offset = self._locators[target].sequence_at(row)
        sample = target.split.sample(sequence)
        return origin_of(target.split, sequence, sample, offset, checked_int("context", context, 0))

    def _hook(self, name: str) -> StoredHook:
        if not isinstance(name, str) or name not in self._hooks:
            raise unknown_hook(self._name, name, self._hooks)
        return self._hooks[name]

    def _hook_for_rows(self, name: str | None) -> StoredHook:
        """Rows are numbered by hook only where the hooks differ in how many they have."""
        if name is not None:
            return self._hook(name)
        if len({hook.split.rows(hook.name) for hook in self._hooks.values()}) != 1:
            problem = "The hooks differ in their number of rows: pass hook=NAME. " if self._hooks else ""
            raise DistcapError(problem + describe_hooks(self._hooks))
        return next(iter(self._hooks.values()))


class WindowDataset(Dataset[Any]):
    """Item `i` is part `i % parts` of sequence `i // parts`. It can be forked or pickled into workers."""

    def __init__(self, decoder: RowDecoder, parts: int, transform: Callable[[Decoded], Any] | None) -> None:
        self._decoder, self._parts, self._transform = decoder, parts, transform
        split, name = decoder.hook
        if parts > 1 and 0 < split.rows(name) <= split.sequences:
            raise DistcapError(
                f"{split.name} holds one row of {name!r} for each sequence, so parts={parts} would leave "
                "every window empty. Use parts=1, or arrays."
            )
        self._reader = RowReader(split, [name])

    def __len__(self) -> int:
        return self._reader.split.sequences * self._parts

    def __getitem__(self, index: int) -> Any:
        sequence, part = divmod(checked_index(len(self), index, "window"), self._parts)
        rows = self._reader.rows_of(sequence)
        size = len(rows) // self._parts
        encoded = self._reader.read(rows.start + part * size + np.arange(size), self._reader.allocate(size))
        window = self._decoder(list(encoded.values()), item_axes=(0, 1))
        return self._transform(window) if self._transform else window


def _require_same_samples(splits: Mapping[str, StoredSplit]) -> None:
    """Outputs read side by side must hold the same tokens, which their manifests alone tell."""
    (first_name, first), *others = splits.items()
    for name, other in others:
        if reason := _difference(first, other):
            sections = ("seed", "data", "tokens")
            there, here = ({key: s.manifest.job.get(key) for key in sections} for s in (first, other))
            keys = "; ".join(list(differences(there, here))[:3])
            raise DistcapError(
                f"{first_name!r} ({first.name}) and {name!r} ({other.name}) cannot be read side by side: "
                f"{reason}{keys and f' ({keys})'}. Capture both with the same seed, data, tokens "
                "and capture.positions, and let both finish."
            )


def _difference(first: StoredSplit, other: StoredSplit) -> str | None:
    positions = [split.manifest.positions for split in (first, other)]
    if positions[0] != positions[1]:
        return f"their positions are {positions[0]} and {positions[1]}"
    if first.sequences != other.sequences:
        return f"they hold {first.sequences:,} and {other.sequences:,} sequences"
    if _sample_sum(first) != _sample_sum(other):
        return "their tokens or positions differ"
    return None


def _sample_sum(split: StoredSplit) -> int:
    return sum(int(entry.sample_sum, 16) for entry in split.entries) % 2**64
