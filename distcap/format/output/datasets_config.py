"""Tells `datasets.load_dataset` which files are the data. Left to guess, it would take the receipts."""

from typing import Any

import yaml

from distcap.format.names import DATASETS_PATH, JSON_MEMBER, POSITIONS_MEMBER, SHARDS, TOKENS_MEMBER
from distcap.format.output.manifest import Manifest
from distcap.storage.folder import Folder


def mark_unfinished(folder: Folder, *, again: bool = False) -> None:
    """`datasets` fails on a file that is not there, and prints its name."""
    configs = [{"config_name": "default", "data_files": "the-distcap-job-is-not-complete.tar"}]
    (folder.replace if again else folder.create)(DATASETS_PATH, yaml.safe_dump({"configs": configs}).encode())


def datasets_config(manifest: Manifest) -> bytes:
    return yaml.safe_dump(datasets_metadata(manifest), sort_keys=False).encode()


def datasets_metadata(manifest: Manifest) -> dict[str, Any]:
    # Declared, since `datasets` would guess the types from five samples, and kept columns vary.
    features: list[dict[str, Any]] = [{"name": JSON_MEMBER, "dtype": "json"}]
    if manifest.tokens:
        features.append({"name": TOKENS_MEMBER, "list": "int32"})
    if manifest.tokens and manifest.rows.stores_positions:
        features.append({"name": POSITIONS_MEMBER, "list": "int32"})
    features += [{"name": name, "list": dtype.name} for name, dtype in manifest.selections.vectors.items()]
    for hook in manifest.hooks.values():
        features += [{"name": member.name, "list": {"list": member.dtype.name}} for member in hook.layout]
    features += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    files = [
        {"split": split, "path": f"{SHARDS}/{split}-*.tar"}
        for split, totals in manifest.totals.items()
        if totals.sequences
    ]
    return {
        "tags": ["distcap", "webdataset", *(["activations", "interpretability"] if manifest.hooks else [])],
        "configs": [{"config_name": "default", "data_files": files}],
        "dataset_info": {"features": features},
    }
