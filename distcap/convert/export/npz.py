"""The folder that trainers of sparsity predictors read: each layer's MLP input beside its gate."""

import csv
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcap.convert.export.destination import staged_folder
from distcap.convert.export.source import Exported, ExportSource
from distcap.errors import DistcapError

BATCH_BYTES = 128_000_000
BATCH_ROWS = 1024
"""Those trainers load a file's whole array to take one row, so files stay small."""

_ARRAYS = {"mlp_in": "hidden_states", "mlp_gate": "mlp_activations"}


def is_exported(site: str | None) -> bool:
    return site in _ARRAYS


def export(source: ExportSource, target: Path) -> Exported:
    manifest = source.split.manifest
    arrays = _array_names(source)
    rows = source.split.totals.rows[source.hooks[0]]
    widths = {manifest.hooks[hook].site: source.columns(hook) for hook in reversed(source.hooks)}
    data = manifest.job["data"]
    metadata = {
        "model_name": manifest.model.name if manifest.model else None,
        "dataset_name": ", ".join(data["source"] or manifest.parts),
        "dataset_config": data.get("config"),
        "num_samples": rows,
        "num_layers": len(arrays) // 2,
        "hidden_dim": widths["mlp_in"],
        "intermediate_dim": widths["mlp_gate"],
    }
    with staged_folder(target, source.dense_bytes(signs=False)) as folder:
        (folder / "arrays").mkdir()
        with open(folder / "dataset.csv", "w", newline="") as file:
            index = csv.writer(file)
            index.writerow(["batch_file", "batch_index"])
            for number, batch in enumerate(_batches(source, arrays)):
                name = f"batch_{number:06d}.npz"
                np.savez(folder / "arrays" / name, **batch)
                index.writerows((name, row) for row in range(len(next(iter(batch.values())))))
        (folder / "metadata.json").write_text(json.dumps(metadata, indent=2))
    notes = []
    if others := [hook for hook, record in manifest.hooks.items() if not is_exported(record.site)]:
        notes.append(f"Left out {', '.join(others)}: the format holds only mlp_in and mlp_gate.")
    if any(manifest.hooks[hook].store == "sign" for hook in source.hooks):
        notes.append("Hooks that were stored as signs are 1 where the value was above zero, and 0 elsewhere.")
    return Exported(source.split.sequences, notes)


def _array_names(source: ExportSource) -> dict[str, str]:
    """Each array's hook. Every layer must have both."""
    arrays: dict[str, str] = {}
    records = {name: source.split.hooks[name] for name in source.hooks}
    present = {(record.site, record.layer) for record in records.values()}
    for name, record in records.items():
        if record.site not in _ARRAYS:
            raise DistcapError(f"--hook {name}: --format npz holds only mlp_in and mlp_gate. Leave it out.")
        for site in _ARRAYS:
            if (site, record.layer) not in present:
                raise DistcapError(
                    f"--format npz needs {site}.{record.layer} beside {name}. "
                    "Capture both, or choose with --hook the layers that have both."
                )
        if source.split.selection(name) != source.split.selection(first := source.hooks[0]):
            raise DistcapError(
                f"--format npz puts rows side by side, and {first} and {name} differ in their positions",
                remedy="Choose hooks of one kind with --hook, or use --format datasets.",
            )
        array = f"{_ARRAYS[record.site]}_layer_{record.layer}"
        if arrays.setdefault(array, name) != name:
            raise DistcapError(f"{name} and {arrays[array]} are the same site. Choose one with --hook.")
    return arrays


def _batches(source: ExportSource, arrays: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Equally many rows in all but the last. Each reuses the memory of the one before."""
    dtypes = {hook: source.dtype_of(hook, signs=False) for hook in arrays.values()}
    row_bytes = sum(source.columns(hook) * dtype.itemsize for hook, dtype in dtypes.items())
    size = max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes))
    batch: dict[str, NDArray[Any]] = {
        array: np.empty((size, source.columns(hook)), dtypes[hook]) for array, hook in arrays.items()
    }
    filled = 0
    for _, sample in source.samples():
        waiting = {array: source.rows(sample, hook, signs=False) for array, hook in arrays.items()}
        while count := min(size - filled, *map(len, waiting.values())):
            for array, rows in waiting.items():
                batch[array][filled : filled + count] = rows[:count]
                waiting[array] = rows[count:]
            filled = (filled + count) % size
            if not filled:
                yield batch
    if filled:
        yield {array: rows[:filled] for array, rows in batch.items()}
