"""`distcap push`: uploads an output to the Hugging Face Hub."""

from typing import Annotated

import typer

from distcap.cli.arguments import OutputOrJob, target_from
from distcap.cli.printing import say, warn
from distcap.job.quantities import counted


def push(
    arguments: OutputOrJob,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A dataset repository: USER/NAME.")],
    public: Annotated[bool, typer.Option("--public", help="Let everybody read it.")] = False,
) -> None:
    """Upload an output to the Hub as a private dataset. A rerun sends what is missing."""
    from distcap.convert.push import push_output
    from distcap.format.output.reader import Output

    output, options, _ = target_from(arguments)
    opened = Output.open(output, options)
    # Lines, since the Hub's client draws bars of its own.
    pushed = push_output(
        opened,
        repo,
        public=public,
        progress=lambda done, total: warn(f"{done:,} of {total:,} shards are there"),
    )
    earlier = len(opened.manifest.shards) - pushed.shards
    say(
        f"{pushed.url} is complete, and {'private' if pushed.private else 'public'}: sent "
        + counted(pushed.shards, "shard")
        + (f", besides {earlier:,} that it had." if earlier else ".")
    )
