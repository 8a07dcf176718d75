"""The cache of latents that EleutherAI's delphi explains and scores."""

import dataclasses
import json
import math
import os
import shutil
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.convert.batching import in_batches
from distcap.convert.export.destination import staged_folder
from distcap.convert.export.source import Exported, ExportSource, short_ones_note
from distcap.errors import DistcapError
from distcap.format.names import TOKENS_MEMBER
from distcap.format.output.reader import StoredSample

_FEWEST_FILES = 5  # As delphi makes. It loads one at a time.
_UINT16_END = 2**16
_EXAMPLE_TOKENS = 32
_HEADER_BYTES = 504
_BATCH_BYTES = 32_000_000
_DTYPE_NAMES = {"uint16": "U16", "uint32": "U32", "int32": "I32", "float16": "F16", "float32": "F32"}


def export(source: ExportSource, target: Path) -> Exported:
    source = dataclasses.replace(source, dtype=source.dtype or "float16")
    _refuse_unfit(source)
    manifest = source.split.manifest
    assert manifest.tokens is not None
    length = manifest.tokens.length
    full = sum(
        source.split.output.receipt(entry).members[TOKENS_MEMBER].sizes.count(4 * length)
        for entry in source.split.entries
    )
    if not full:
        raise DistcapError(
            f"delphi takes only full sequences, and none has {length:,} tokens",
            remedy="Capture with tokens.mode=pack.",
        )
    config = {"model_name": manifest.tokens.tokenizer, "cache_ctx_len": length, "n_tokens": full * length}
    with staged_folder(target, _size(source, full, length)) as staging:
        hooks = [
            _HookFiles(staging / "latents" / hook, source, hook, max(full, length)) for hook in source.hooks
        ]
        samples = (s for _, s in source.samples() if s.tokens is not None and len(s.tokens) == length)
        row_bytes, done = source.split.row_bytes(source.hooks), 0
        for batch in in_batches(samples, lambda _: length * row_bytes, _BATCH_BYTES):
            _append(staging / "tokens", np.stack([np.asarray(sample.tokens) for sample in batch]))
            for files in hooks:
                files.add(batch, done)
            done += len(batch)
        for files in hooks:
            files.finish(staging / "tokens", (full, length), config)
        (staging / "tokens").unlink()
    notes = short_ones_note(source, full, length)
    if length % _EXAMPLE_TOKENS:
        notes.append(
            f"In delphi, set example_ctx_len to a divisor of {length}: {_EXAMPLE_TOKENS} is not one."
        )
    return Exported(full, [*notes, f"In delphi, give LatentDataset the raw_dir {target / 'latents'}."])


def _refuse_unfit(source: ExportSource) -> None:
    split = source.split
    for hook in source.hooks:
        if not split.hooks[hook].sae:
            raise DistcapError(
                f"--format delphi holds an SAE's latents, and {hook} has none",
                remedy="Capture with a hook such as {site: resid_post.6, sae: PATH}.",
            )
        if (
            split.manifest.tokens is None
            or split.is_pooled(hook)
            or not split.selection(hook).covers_the_text
        ):
            raise DistcapError(
                f"delphi needs the latents of every token, and {hook} does not have them",
                remedy="Capture text with capture.positions=all or content.",
            )
    source.refuse_overflow()


def _edges(width: int) -> list[int]:
    files = min(width, max(_FEWEST_FILES, math.ceil(width / _UINT16_END)))
    return [width * file // files for file in range(files + 1)]


def _location_dtype(largest_axis: int) -> np.dtype[Any]:
    return np.dtype("<u2" if largest_axis <= _UINT16_END else "<u4")


def _size(source: ExportSource, full: int, length: int) -> int:
    split, size = source.split, 4 * full * length
    for hook in source.hooks:
        found = split.output.statistics(split.split, hook)
        entry = 3 * _location_dtype(max(full, length)).itemsize + source.dtype_of(hook).itemsize
        size += round(float(found["count"] * found["share_positive"].sum())) * entry
        size += (len(_edges(split.hooks[hook].width)) - 1) * 4 * full * length
    return size


def _append(path: Path, array: NDArray[Any]) -> None:
    with open(path, "ab") as file:
        file.write(array.tobytes())


class _HookFiles:
    """A file for each range of latents. The safetensors library would need each one whole in memory."""

    def __init__(self, folder: Path, source: ExportSource, hook: str, largest_axis: int) -> None:
        self._folder, self._hook, self._record = folder, hook, source.split.hooks[hook]
        self._location, self._value = _location_dtype(largest_axis), source.dtype_of(hook)
        self._ranges = {
            folder / f"{start}_{end - 1}.safetensors": range(start, end)
            for start, end in pairwise(_edges(self._record.width))
        }
        folder.mkdir(parents=True)
        for path in self._ranges:
            path.write_bytes(bytes(8 + _HEADER_BYTES))

    def add(self, samples: Iterable[StoredSample], first: int) -> None:
        parts = []
        for number, sample in enumerate(samples, first):
            values, indices = (sample.members[name] for name in self._record.members)
            rows, slots = np.nonzero(values)
            places = (
                np.full(len(rows), number),
                sample.positions_of(self._hook, len(values))[rows],
                indices[rows, slots],
            )
            parts.append((np.stack(places, axis=1), values[rows, slots]))
        locations, values = map(np.concatenate, zip(*parts, strict=True))
        for path, latents in self._ranges.items():
            inside = (latents.start <= locations[:, 2]) & (locations[:, 2] < latents.stop)
            _append(path, (locations[inside] - [0, 0, latents.start]).astype(self._location))
            _append(path.with_suffix(".values"), values[inside].astype(self._value))

    def finish(self, tokens: Path, shape: tuple[int, int], config: dict[str, Any]) -> None:
        """Every file gets the tokens, since delphi takes them from the first one that it opens."""
        for path in self._ranges:
            values = path.with_suffix(".values")
            count = values.stat().st_size // self._value.itemsize
            tensors = {
                "locations": (self._location, (count, 3)),
                "activations": (self._value, (count,)),
                "tokens": (np.dtype("<i4"), shape),
            }
            with open(path, "r+b") as file:
                file.write(_header(tensors))
                file.seek(0, os.SEEK_END)
                for part in (values, tokens):
                    with open(part, "rb") as waiting:
                        shutil.copyfileobj(waiting, file)
            values.unlink()
        (self._folder / "config.json").write_text(json.dumps(config))


def _header(tensors: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> bytes:
    """Of a safetensors file, padded with spaces as that format allows."""
    fields, start = {}, 0
    for name, (dtype, shape) in tensors.items():
        end = start + dtype.itemsize * math.prod(shape)
        fields[name] = {"dtype": _DTYPE_NAMES[dtype.name], "shape": shape, "data_offsets": [start, end]}
        start = end
    return _HEADER_BYTES.to_bytes(8, "little") + json.dumps(fields).encode().ljust(_HEADER_BYTES)
