"""`distcap show`: a sample's tokens with a value each, or the contexts of a channel's largest values."""

from typing import Annotated

import typer

from distcap.cli.arguments import OutputOrJob, split_from
from distcap.cli.meter import meter
from distcap.errors import DistcapError


def show(
    arguments: OutputOrJob,
    sample: Annotated[int | None, typer.Option(help="The sample's place in its split. Default: 0.")] = None,
    hook: Annotated[str | None, typer.Option(help="Default: the first.")] = None,
    channel: Annotated[
        int | None, typer.Option(help="Show this channel or latent, not the row's norm.")
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="Find this many largest values.")] = None,
    skip_special: Annotated[
        bool, typer.Option("--skip-special", help="With --top: pass over BOS and other special tokens.")
    ] = False,
    split: Annotated[str, typer.Option(help="train or validation.")] = "train",
) -> None:
    """Print a sample's text with a value for each token, or the contexts of the largest values."""
    from distcap.cli.token_printing import say_hits, say_sample
    from distcap.inspection.values import TokenMetric, top_hits

    if top is not None and sample is not None:
        raise DistcapError("--top searches all samples, and --sample shows one. Give only one of them.")
    if top is None and skip_special:
        raise DistcapError("--skip-special narrows a search. Add --top 10, or leave it out.")
    chosen = split_from(arguments, split)
    hooks = [chosen.hook_named(hook)] if hook is not None else list(chosen.hooks)
    metric = TokenMetric(chosen, hooks[0], channel) if hooks else None
    if metric is None and (top is not None or channel is not None):
        raise DistcapError(f"{chosen.name} has only tokens. Leave out --top and --channel.")
    if sample is not None and not 0 <= sample < chosen.sequences:
        raise DistcapError(
            f"--sample {sample}: the {split} split of {chosen.name} has samples 0 to {chosen.sequences - 1}."
        )
    if metric is None or top is None:
        say_sample(chosen, sample or 0, metric)
        return
    with meter("searching") as progress:
        hits = top_hits(metric, top, skip_special=skip_special, progress=progress)
    say_hits(metric, hits)
