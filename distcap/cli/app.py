"""The `distcap` command: its subcommands, and how errors become messages and exit codes."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer
from dotenv import load_dotenv

from distcap.cli.adapt import adapt
from distcap.cli.export import export
from distcap.cli.generate import generate
from distcap.cli.import_ import import_
from distcap.cli.init import init
from distcap.cli.merge import merge
from distcap.cli.plan import plan
from distcap.cli.printing import set_rank_prefix, warn
from distcap.cli.push import push
from distcap.cli.report import report
from distcap.cli.show import show
from distcap.cli.sites import sites
from distcap.cli.stats import stats
from distcap.cli.status import status
from distcap.cli.verify import verify
from distcap.errors import DistcapError
from distcap.job.secrets import redacted

_COMMANDS: list[Callable[..., None]] = [
    generate,
    plan,
    status,
    merge,
    verify,
    stats,
    sites,
    show,
    report,
    export,
    import_,
    push,
    adapt,
    init,
]


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Capture a neural network's activations into WebDataset shards.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for command in _COMMANDS:
        app.command(command.__name__.rstrip("_"))(command)
    return app


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(redacted(record.getMessage()), "warning: ")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    handler = _Warnings(logging.WARNING)
    logging.getLogger("distcap").addHandler(handler)
    try:
        build_app()(arguments, prog_name="distcap")
    except DistcapError as error:
        warn(redacted(str(error)), "error: ")
        sys.exit(error.exit_code)
    except Exception:
        warn(f"unexpected failure\n{redacted(traceback.format_exc())}", "error: ")
        sys.exit(1)
    finally:
        logging.getLogger("distcap").removeHandler(handler)
        set_rank_prefix("")
    sys.exit(0)


def run_as_program(command: str | None = None) -> NoReturn:
    """The entry point of `distcap`, or of `python -m distcap.COMMAND`."""
    load_dotenv(".env")
    try:
        main([command, *sys.argv[1:]] if command else None)
    except SystemExit as end:
        if not isinstance(end.code, int) or end.code == 0:
            raise
        # A stage's thread may still be in native code, where Python's shutdown can abort it.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(end.code)
