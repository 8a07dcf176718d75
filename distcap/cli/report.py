"""`distcap report`: writes one HTML page about an output."""

from typing import Annotated

import typer

from distcap.cli.arguments import OutputOrJob, target_from
from distcap.cli.printing import say
from distcap.extras import require_extra


def report(
    arguments: OutputOrJob,
    to: Annotated[str, typer.Option(metavar="FILE", help="Where to write the page.")] = "report.html",
    split: Annotated[str, typer.Option(help="train or validation.")] = "train",
) -> None:
    """Write one self-contained HTML page with an output's sizes, times and plots."""
    require_extra("plot", "distcap report")
    from distcap.read.choosing import chosen_split
    from distcap.read.views.report import write_report
    from distcap.store.output import Output

    output, options, _ = target_from(arguments)
    chosen = chosen_split(Output.open(output, options), split)
    say(f"Wrote {write_report(chosen, to)}. Open it in a browser.")
