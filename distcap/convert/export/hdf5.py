"""One HDF5 file for each hook, with one `[samples, positions, channels]` dataset."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from distcap.convert.batching import in_batches
from distcap.convert.export.destination import staged_file, staged_folder
from distcap.convert.export.source import Exported, ExportSource, array_bytes
from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.job.quantities import counted

DATASET = "activations"
BATCH_BYTES = 16_000_000


def export(source: ExportSource, target: Path) -> Exported:
    require_extra("hdf5", "--format hdf5")
    source.refuse_pairs("hdf5")
    one_file = target.suffix.lower() in (".h5", ".hdf5")
    if one_file and len(source.hooks) > 1:
        raise DistcapError(
            f"{target.name} can hold one hook, and there are {len(source.hooks)}. "
            "Choose one with --hook, or give a folder to --to."
        )
    lengths = source.lengths()
    positions = {hook: _positions(source, hook, found) for hook, found in lengths.items()}
    count = min(lengths[hook][positions[hook]] for hook in source.hooks)
    with (staged_file if one_file else staged_folder)(target, source.dense_bytes()) as path:
        paths = {hook: path if one_file else path / f"{hook}.h5" for hook in source.hooks}
        _write(source, paths, count, positions)
    short = source.split.sequences - count
    note = f"Left out {counted(short, 'sequence')} shorter than the rest: packing leaves one at a lane's end."
    return Exported(count, [note] if short else [])


def _positions(source: ExportSource, hook: str, lengths: Counter[int]) -> int:
    manifest = source.split.manifest
    packed = (
        manifest.tokens is not None
        and manifest.tokens.mode == "pack"
        and source.split.selection(hook).is_every_token
    )
    if len(lengths) > 1 and not packed:
        raise DistcapError(
            f"the samples of {hook} have from {min(lengths):,} to {max(lengths):,} rows, and an HDF5 dataset "
            "has one shape. Use --format datasets, which holds any lengths."
        )
    return max(lengths)


def _write(source: ExportSource, paths: Mapping[str, Path], count: int, positions: Mapping[str, int]) -> None:
    import h5py

    records = ({hook: source.rows(sample, hook) for hook in paths} for _, sample in source.samples())
    full = (record for record in records if all(len(record[hook]) == positions[hook] for hook in paths))
    with contextlib.ExitStack() as stack:
        stored = {}
        for hook, path in paths.items():
            # The file is ours alone, and HDF5's locks fail on some cluster filesystems.
            file = stack.enter_context(h5py.File(path, "w", locking=False))
            shape = (count, positions[hook], source.columns(hook))
            stored[hook] = file.create_dataset(DATASET, shape, source.dtype_of(hook))
        done = 0
        for batch in in_batches(full, array_bytes, BATCH_BYTES):
            for hook, dataset in stored.items():
                dataset[done : done + len(batch)] = np.stack([record[hook] for record in batch])
            done += len(batch)
        assert done == count
