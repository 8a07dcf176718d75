"""`distcap import`: turns HDF5 activation files into an output."""

from typing import Annotated

import typer

from distcap.cli.meter import meter
from distcap.cli.printing import say
from distcap.extras import require_extra
from distcap.job.quantities import counted, format_size


def import_(
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help="HDF5 files, globs or folders.")],
    to: Annotated[str, typer.Option(metavar="OUTPUT", help="The output to write: a folder or URL.")],
    hook: Annotated[str, typer.Option(help="The name to store the activations under.")] = "activations",
    dataset: Annotated[str | None, typer.Option(help="The dataset to read, if a file has several.")] = None,
) -> None:
    """Turn HDF5 activation files into an output, with statistics."""
    require_extra("hdf5", "distcap import")
    from distcap.convert.importing import import_files
    from distcap.storage.opening import open_folder

    folder = open_folder(to)
    with meter("importing") as progress:
        manifest = import_files(files, folder, hook, dataset, progress)
    totals, sources = manifest.totals["train"], len(manifest.job["import"]["files"])
    say(
        f"{folder.name} is complete: {counted(totals.sequences, 'sample')} with "
        f"{counted(totals.rows[hook], 'row')} of {hook}, from {counted(sources, 'file')}, "
        f"in {counted(len(manifest.shards), 'shard')} ({format_size(totals.bytes)})."
    )
