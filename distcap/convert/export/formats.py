"""Checks what an export was asked for, and hands it to its format."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from distcap.convert.export import drafts, npz
from distcap.convert.export.source import Exported, ExportSource
from distcap.errors import DistcapError
from distcap.format.output.reader import OnProgress
from distcap.job.quantities import counted
from distcap.read.split import StoredSplit


def export_split(
    split: StoredSplit,
    format: str,
    target: Path,
    *,
    hooks: Sequence[str],
    dtype: str | None,
    progress: OnProgress,
) -> Exported:
    """`format` names a module of this package, which is imported only now: `datasets` takes a second."""
    source = ExportSource(split, _hooks(split, format, hooks), dtype, progress)
    if dtype and not source.hooks:
        raise DistcapError("--dtype is for activations, and this export holds only tokens. Leave it out.")
    source.refuse_overflow()
    exported: Exported = import_module(f"distcap.convert.export.{format}").export(source, target)
    others = [
        f"Left out the {other} split ({counted(totals.sequences, 'sequence')}): use --split {other}."
        for other, totals in split.manifest.totals.items()
        if other != split.split and totals.sequences
    ]
    return exported._replace(notes=[*others, *exported.notes])


def _hooks(split: StoredSplit, format: str, asked: Sequence[str]) -> list[str]:
    if format == "tokens":
        if asked:
            raise DistcapError("--hook is for activations, and --format tokens holds none. Leave it out.")
        return []
    if format in drafts.FORMATS:
        return drafts.draft_hooks(split, format, asked)
    if asked:
        return list(dict.fromkeys(map(split.hook_named, asked)))
    stored = split.hooks
    if format == "delphi" and (latents := [name for name, hook in stored.items() if hook.sae]):
        return latents
    hooks = [name for name, hook in stored.items() if format != "npz" or npz.is_exported(hook.site)]
    if hooks or format == "datasets":
        return hooks
    if stored:
        raise DistcapError(
            f"--format npz holds mlp_in and mlp_gate, and {split.name} has neither. "
            'Capture with capture.hooks=["mlp_in.*", "mlp_gate.*"], or choose another format.'
        )
    raise DistcapError(f"{split.name} has only tokens. Use --format tokens or datasets.")
