"""The folder that SAELens takes as its `cached_activations_path`."""

from pathlib import Path

import datasets

from distcap.errors import DistcapError
from distcap.job.quantities import counted
from distcap.job.saelens_names import saelens_name
from distcap.read.exports.arrow_folder import write_arrow_folder
from distcap.read.exports.destination import staged_folder
from distcap.read.exports.selection import Exported, Selection
from distcap.store.hooks import HookRecord


def column_name(name: str, hook: HookRecord) -> str:
    """A name that the job chose itself is kept."""
    theirs = saelens_name(hook.site, hook.layer)
    return theirs if theirs and name == f"{hook.site}.{hook.layer}" else name


def export(selection: Selection, target: Path) -> Exported:
    manifest = selection.split.manifest
    if manifest.tokens is None or manifest.positions != "all":
        has = f"has positions: {manifest.positions}" if manifest.tokens else "has no tokens"
        raise DistcapError(
            f"SAELens's cache holds a row for every token, and {selection.split.name} {has}. "
            "Hand its trainer `distcap.load(...).batches(...)` instead, or use --format datasets."
        )
    selection.refuse_pairs("saelens")
    length = manifest.tokens.length
    columns = {column_name(name, manifest.hooks[name]): name for name in selection.hooks}
    if len(columns) < len(selection.hooks) or "token_ids" in columns:
        raise DistcapError("two columns would have one name. Export the hooks one at a time with --hook.")
    lengths = selection.lengths()
    for hook, found in lengths.items():
        if found != lengths[selection.hooks[0]]:
            raise DistcapError(
                f"{hook} and {selection.hooks[0]} differ in their rows. Choose one with --hook."
            )
    full = lengths[selection.hooks[0]][length]
    if not full:
        raise DistcapError(
            f"SAELens takes only full sequences, and none has {length:,} tokens. "
            "Capture with tokens.mode=pack, or use --format datasets."
        )
    features = datasets.Features(
        {
            column: datasets.Array2D(
                (length, selection.columns(hook)), selection.dtype_of(hook, signs=False).name
            )
            for column, hook in columns.items()
        }
        | {"token_ids": datasets.List(datasets.Value("int32"), length=length)}
    )
    records = (
        {column: selection.rows(sample, hook, signs=False) for column, hook in columns.items()}
        | {"token_ids": sample.tokens}
        for _, sample in selection.samples()
        if sample.tokens is not None and len(sample.tokens) == length
    )
    size = selection.dense_bytes(signs=False) * full * length // selection.split.totals.tokens
    with staged_folder(target, size) as folder:
        write_arrow_folder(folder, selection, features, records)
    short = selection.split.sequences - full
    notes = [f"Left out {counted(short, 'sequence')} shorter than {length:,} tokens."] if short else []
    notes += [
        f"In SAELens, set hook_name={column!r}, context_size={length} and d_in={selection.columns(hook)}."
        for column, hook in columns.items()
    ]
    return Exported(full, notes)
