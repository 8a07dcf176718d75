"""The folder that SAELens takes as its `cached_activations_path`."""

from pathlib import Path

import datasets

from distcap.convert.export.arrow_folder import write_arrow_folder
from distcap.convert.export.destination import staged_folder
from distcap.convert.export.source import Exported, ExportSource, short_ones_note
from distcap.errors import DistcapError
from distcap.format.plan.hooks import HookRecord
from distcap.job.site_names import saelens_name


def column_name(name: str, hook: HookRecord) -> str:
    """A name that the job chose itself is kept."""
    theirs = saelens_name(hook.site, hook.layer)
    return theirs if theirs and name == f"{hook.site}.{hook.layer}" else name


def export(source: ExportSource, target: Path) -> Exported:
    manifest = source.split.manifest
    partial = [rows for rows in map(source.split.selection, source.hooks) if not rows.is_every_token]
    if manifest.tokens is None or partial:
        has = f"has positions: {partial[0]}" if manifest.tokens else "has no tokens"
        raise DistcapError(
            f"SAELens's cache holds a row for every token, and {source.split.name} {has}. "
            "Hand its trainer `distcap.load(...).batches(...)` instead, or use --format datasets."
        )
    source.refuse_pairs("saelens")
    length = manifest.tokens.length
    columns = {column_name(name, manifest.hooks[name]): name for name in source.hooks}
    if len(columns) < len(source.hooks) or "token_ids" in columns:
        raise DistcapError("two columns would have one name. Export the hooks one at a time with --hook.")
    lengths = source.lengths()
    for hook, found in lengths.items():
        if found != lengths[source.hooks[0]]:
            raise DistcapError(f"{hook} and {source.hooks[0]} differ in their rows. Choose one with --hook.")
    full = lengths[source.hooks[0]][length]
    if not full:
        raise DistcapError(
            f"SAELens takes only full sequences, and none has {length:,} tokens. "
            "Capture with tokens.mode=pack, or use --format datasets."
        )
    features = datasets.Features(
        {
            column: datasets.Array2D((length, source.columns(hook)), source.dtype_of(hook, signs=False).name)
            for column, hook in columns.items()
        }
        | {"token_ids": datasets.List(datasets.Value("int32"), length=length)}
    )
    records = (
        {column: source.rows(sample, hook, signs=False) for column, hook in columns.items()}
        | {"token_ids": sample.tokens}
        for _, sample in source.samples()
        if sample.tokens is not None and len(sample.tokens) == length
    )
    size = source.dense_bytes(signs=False) * full * length // source.split.totals.tokens
    with staged_folder(target, size) as folder:
        write_arrow_folder(folder, source, features, records)
    notes = short_ones_note(source, full, length)
    notes += [
        f"In SAELens, set hook_name={column!r}, context_size={length} and d_in={source.columns(hook)}."
        for column, hook in columns.items()
    ]
    return Exported(full, notes)
