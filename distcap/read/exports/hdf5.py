"""One HDF5 file for each hook, with one `[samples, positions, channels]` dataset."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from distcap.errors import DistcapError
from distcap.extras import require_extra
from distcap.job.quantities import counted
from distcap.read.exports.destination import staged_file, staged_folder
from distcap.read.exports.selection import Exported, Selection, in_batches

DATASET = "activations"
BATCH_BYTES = 16_000_000


def export(selection: Selection, target: Path) -> Exported:
    require_extra("hdf5", "--format hdf5")
    selection.refuse_pairs("hdf5")
    one_file = target.suffix.lower() in (".h5", ".hdf5")
    if one_file and len(selection.hooks) > 1:
        raise DistcapError(
            f"{target.name} can hold one hook, and there are {len(selection.hooks)}. "
            "Choose one with --hook, or give a folder to --to."
        )
    lengths = selection.lengths()
    positions = {hook: _positions(selection, hook, found) for hook, found in lengths.items()}
    count = min(lengths[hook][positions[hook]] for hook in selection.hooks)
    with (staged_file if one_file else staged_folder)(target, selection.dense_bytes()) as path:
        paths = {hook: path if one_file else path / f"{hook}.h5" for hook in selection.hooks}
        _write(selection, paths, count, positions)
    short = selection.split.sequences - count
    note = f"Left out {counted(short, 'sequence')} shorter than the rest: packing leaves one at a lane's end."
    return Exported(count, [note] if short else [])


def _positions(selection: Selection, hook: str, lengths: Counter[int]) -> int:
    manifest = selection.split.manifest
    packed = manifest.tokens is not None and manifest.tokens.mode == "pack" and manifest.positions == "all"
    if len(lengths) > 1 and not packed:
        raise DistcapError(
            f"the samples of {hook} have from {min(lengths):,} to {max(lengths):,} rows, and an HDF5 dataset "
            "has one shape. Use --format datasets, which holds any lengths."
        )
    return max(lengths)


def _write(selection: Selection, paths: Mapping[str, Path], count: int, positions: Mapping[str, int]) -> None:
    import h5py

    records = ({hook: selection.rows(sample, hook) for hook in paths} for _, sample in selection.samples())
    full = (record for record in records if all(len(record[hook]) == positions[hook] for hook in paths))
    with contextlib.ExitStack() as stack:
        stored = {}
        for hook, path in paths.items():
            # The file is ours alone, and HDF5's locks fail on some cluster filesystems.
            file = stack.enter_context(h5py.File(path, "w", locking=False))
            shape = (count, positions[hook], selection.columns(hook))
            stored[hook] = file.create_dataset(DATASET, shape, selection.dtype_of(hook))
        done = 0
        for batch in in_batches(full, BATCH_BYTES):
            for hook, dataset in stored.items():
                dataset[done : done + len(batch)] = np.stack([record[hook] for record in batch])
            done += len(batch)
        assert done == count
