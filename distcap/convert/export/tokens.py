"""All tokens of a split, end to end, in one flat array."""

from pathlib import Path
from typing import Any

import numpy as np

from distcap.convert.export.destination import staged_file
from distcap.convert.export.source import Exported, ExportSource
from distcap.errors import DistcapError
from distcap.format.shard.tar import npy_header

_DTYPES: dict[str, np.dtype[Any]] = {".npy": np.dtype("<i4"), ".bin": np.dtype("<u2")}


def export(source: ExportSource, target: Path) -> Exported:
    suffix = target.suffix.lower()
    if source.split.manifest.tokens is None:
        raise DistcapError(f"{source.split.name} has no tokens. Choose another --format.")
    if suffix not in _DTYPES:
        raise DistcapError(f"--to {target.name}: end the name with .npy (int32) or .bin (bare uint16).")
    dtype, totals = _DTYPES[suffix], source.split.totals
    largest = np.iinfo(dtype).max
    with staged_file(target, totals.tokens * dtype.itemsize) as path, open(path, "wb") as file:
        if suffix == ".npy":
            file.write(npy_header(dtype, (totals.tokens,)))
        for key, sample in source.samples():
            assert sample.tokens is not None
            # A bare file cannot say its type, so a wider one would be misread without an error.
            if (token := sample.tokens.max(initial=0)) > largest:
                raise DistcapError(f"{key} has the token id {token}, too large for uint16. Export to .npy.")
            file.write(sample.tokens.astype(dtype, copy=False).data)
    return Exported(totals.sequences, [f"It holds {totals.tokens:,} tokens as {dtype.name}."])
