"""`distcap export`: writes an output in another tool's format."""

from typing import Annotated, Literal

import typer

from distcap.cli.arguments import OutputOrJob, local_path, split_from
from distcap.cli.meter import meter
from distcap.cli.printing import say
from distcap.job.quantities import counted


def export(
    arguments: OutputOrJob,
    format: Annotated[
        Literal["saelens", "hdf5", "npz", "datasets", "tokens", "delphi", "speculators", "specforge"],
        typer.Option("--format"),
    ],
    to: Annotated[str, typer.Option(metavar="DEST", help="A new folder or file on a local disk.")],
    hook: Annotated[list[str] | None, typer.Option(help="Only this hook. May be repeated.")] = None,
    split: Annotated[str, typer.Option(help="train or validation.")] = "train",
    dtype: Annotated[
        Literal["float32", "float16"] | None, typer.Option(help="Default: the smaller that loses nothing.")
    ] = None,
) -> None:
    """Write an output in another tool's format."""
    from distcap.convert.export.formats import export_split

    chosen, target = split_from(arguments, split), local_path(to)
    with meter("exporting") as progress:
        exported = export_split(chosen, format, target, hooks=hook or (), dtype=dtype, progress=progress)
    say(f"Wrote {counted(exported.sequences, 'sequence')} to {to}.")
    for note in exported.notes:
        say(note)
