"""`distcap report`: writes one HTML page about an output."""

from typing import Annotated

import typer

from distcap.cli.arguments import OutputOrJob, local_path, split_of, target_from
from distcap.cli.printing import say
from distcap.extras import require_extra


def report(
    arguments: OutputOrJob,
    to: Annotated[str, typer.Option(metavar="FILE", help="Where to write the page.")] = "report.html",
    split: Annotated[str, typer.Option(help="train or validation.")] = "train",
) -> None:
    """Write one self-contained HTML page with an output's sizes, times and plots."""
    require_extra("plot", "distcap report")
    from distcap.inspection.report import write_report

    target = target_from(arguments)
    page = write_report(split_of(target, split), local_path(to), target.job)
    say(f"Wrote {page}. Open it in a browser.")
