"""Writes the folder that `datasets.load_from_disk` opens.

`Dataset.save_to_disk` needs the whole table first, in memory or in a second copy on disk, and goes
through Python lists. Here each batch goes from its arrays into an Arrow stream.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import xxhash

from distcap.convert.batching import in_batches
from distcap.convert.export.source import ExportSource, array_bytes

BATCH_BYTES = 16_000_000
BATCHES_A_FILE = 64


def write_arrow_folder(
    folder: Path,
    source: ExportSource,
    features: datasets.Features,
    records: Iterable[dict[str, Any]],
    format_type: str | None = None,
) -> None:
    schema = features.arrow_schema
    names = []
    numbered = enumerate(in_batches(records, array_bytes, BATCH_BYTES))
    for number, batches in itertools.groupby(numbered, lambda item: item[0] // BATCHES_A_FILE):
        names.append(f"data-{number:05d}.arrow")
        with open(folder / names[-1], "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for _, batch in batches:
                columns = [_column([record[field.name] for record in batch], field.type) for field in schema]
                writer.write_batch(pa.record_batch(columns, schema=schema))
    # `datasets` caches what `map` makes of a dataset under this fingerprint.
    contents = [entry.xxh3_128 for entry in source.split.entries]
    state: dict[str, Any] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": xxhash.xxh3_64_hexdigest(json.dumps([contents, features.to_dict()]).encode()),
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": format_type,
        "_output_all_columns": False,
        "_split": None,
    }
    (folder / "dataset_info.json").write_text(json.dumps({"features": features.to_dict()}, indent=2))
    (folder / "state.json").write_text(json.dumps(state, indent=2))


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if not isinstance(values[0], np.ndarray):
        return pa.array(values, kind)
    joined = np.concatenate(values)
    items = pa.array(joined.reshape(-1))
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(items, type=kind)
    if joined.ndim == 2:
        items = pa.ListArray.from_arrays(
            pa.array(np.arange(len(joined) + 1) * joined.shape[1], pa.int32()), items
        )
    lists = pa.ListArray.from_arrays(pa.array(np.cumsum([0, *map(len, values)]), pa.int32()), items)
    return pa.ExtensionArray.from_storage(kind, lists) if joined.ndim == 2 else lists
