"""`distcap sites`: lists what can be hooked in a model."""

from typing import Annotated

import typer

from distcap.cli.printing import say, say_table


def sites(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder, or package.module:function.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Such as model.revision=main, or data.kind=arrays.")
    ] = None,
) -> None:
    """List a model's sites, module paths and widths. Loads no weights."""
    from distcap.job.overrides import overridden
    from distcap.job.schema import parse_job
    from distcap.model.loading.loader import is_loader
    from distcap.model.loading.traced_model import trace_model
    from distcap.model.planning import pin_model
    from distcap.model.sites.listing import list_modules, list_sites

    settings = {
        "model": {"loader" if is_loader(model) else "name": model},
        # A job needs these, but a listing uses none of them.
        "output": ".",
        "data": {"source": "demo"},
        "capture": {"hooks": ["resid_post.0"]},
    }
    job = parse_job(overridden(settings, overrides or []))
    traced = trace_model(job, pin_model(job))
    if traced.structure is not None:
        present, refused = list_sites(traced.structure)
        if present:
            say_table(present, ["site", "layers", "width", "module", "side"])
        else:
            say("It has no stack of blocks, and so no sites. Hook modules, as in {module: PATH}.")
        say()
        if refused:
            say_table(refused, ["refused", "layers", "because"])
            say()
    modules = list_modules(traced.module, traced.structure, media=traced.takes_media)
    say_table(modules, ["module", "type", "input", "output"])
