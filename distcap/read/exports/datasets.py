"""Every sample as a row of a `datasets` Dataset, whatever its length."""

import json
from pathlib import Path
from typing import Any

import datasets

from distcap.errors import DistcapError
from distcap.read.exports.arrow_folder import write_arrow_folder
from distcap.read.exports.destination import staged_folder
from distcap.read.exports.selection import Exported, Selection
from distcap.read.scanning import is_pair, stores_positions
from distcap.store.output import StoredSample


def export(selection: Selection, target: Path) -> Exported:
    manifest = selection.split.manifest
    features = _features(selection)

    def record(key: str, sample: StoredSample) -> dict[str, Any]:
        values: dict[str, Any] = {"__key__": key, "input_ids": sample.tokens, "positions": sample.positions}
        values["json"] = json.dumps(sample.json)
        for name in selection.hooks:
            if is_pair(hook := manifest.hooks[name]):
                largest, indices = (sample.members[member] for member in hook.members)
                values[f"{name}.values"] = largest.astype(selection.dtype_of(name))
                values[f"{name}.indices"] = indices
            else:
                values[name] = selection.rows(sample, name)
        return values

    totals = selection.split.totals
    with staged_folder(target, selection.dense_bytes() + 4 * totals.tokens) as folder:
        write_arrow_folder(folder, selection, features, (record(*pair) for pair in selection.samples()))
    return Exported(totals.sequences)


def _features(selection: Selection) -> datasets.Features:
    manifest = selection.split.manifest
    # The JSON stays text, since a kept column may change its type from one document to the next.
    features: dict[str, Any] = {"__key__": datasets.Value("string"), "json": datasets.Value("string")}
    if manifest.tokens:
        features["input_ids"] = datasets.List(datasets.Value("int32"))
    if stores_positions(manifest):
        features["positions"] = datasets.List(datasets.Value("int32"))
    for name in selection.hooks:
        if name in ("__key__", "input_ids"):
            raise DistcapError(
                f"the hook {name} has the name of another column. Name the others with --hook."
            )
        shape, dtype = (None, selection.columns(name)), selection.dtype_of(name).name
        if is_pair(manifest.hooks[name]):
            features[f"{name}.values"] = datasets.Array2D(shape, dtype)
            features[f"{name}.indices"] = datasets.Array2D(shape, "int32")
        else:
            features[name] = datasets.Array2D(shape, dtype)
    return datasets.Features(features)
