"""Every sample as a row of a `datasets` Dataset, whatever its length."""

import json
from pathlib import Path
from typing import Any

import datasets

from distcap.convert.export.arrow_folder import write_arrow_folder
from distcap.convert.export.destination import staged_folder
from distcap.convert.export.source import Exported, ExportSource
from distcap.errors import DistcapError
from distcap.format.output.reader import StoredSample
from distcap.read.split import is_pair


def export(source: ExportSource, target: Path) -> Exported:
    manifest = source.split.manifest
    features = _features(source)

    def record(key: str, sample: StoredSample) -> dict[str, Any]:
        values: dict[str, Any] = {"__key__": key, "input_ids": sample.tokens, "positions": sample.positions}
        values |= {"json": json.dumps(sample.json), "mask": sample.mask}
        values |= {f"{name}.positions": positions for name, positions in sample.hook_positions.items()}
        for name in source.hooks:
            if is_pair(hook := manifest.hooks[name]):
                largest, indices = (sample.members[member] for member in hook.members)
                values[f"{name}.values"] = largest.astype(source.dtype_of(name))
                values[f"{name}.indices"] = indices
            else:
                values[name] = source.rows(sample, name)
        return values

    totals = source.split.totals
    with staged_folder(target, source.dense_bytes() + 4 * totals.tokens) as folder:
        write_arrow_folder(folder, source, features, (record(*pair) for pair in source.samples()))
    return Exported(totals.sequences)


def _features(source: ExportSource) -> datasets.Features:
    manifest = source.split.manifest
    # The JSON stays text, since a kept column may change its type from one document to the next.
    features: dict[str, Any] = {"__key__": datasets.Value("string"), "json": datasets.Value("string")}
    if manifest.tokens:
        features["input_ids"] = datasets.List(datasets.Value("int32"))
    if manifest.tokens and manifest.rows.stores_positions:
        features["positions"] = datasets.List(datasets.Value("int32"))
    if manifest.mask is not None:
        features["mask"] = datasets.List(datasets.Value("bool"))
    for name in source.hooks:
        hook, shape, dtype = manifest.hooks[name], (None, source.columns(name)), source.dtype_of(name).name
        own: dict[str, Any] = {f"{name}.values" if is_pair(hook) else name: datasets.Array2D(shape, dtype)}
        if is_pair(hook):
            own[f"{name}.indices"] = datasets.Array2D(shape, "int32")
        if hook.has_own_rows and source.split.positions_member(name):
            own[f"{name}.positions"] = datasets.List(datasets.Value("int32"))
        if own.keys() & {*features, "input_ids"}:
            raise DistcapError(
                f"the hook {name} has the name of another column. Name the others with --hook."
            )
        features |= own
    return datasets.Features(features)
