"""The `distcap` command: its subcommands, and how errors become messages and exit codes."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

import typer

from distcap.cli.printing import warn
from distcap.errors import DistcapError
from distcap.job.secrets import redacted

_COMMANDS = "generate plan status merge verify stats sites show report export import_ push adapt init"


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Capture a neural network's activations into WebDataset shards.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for name in _COMMANDS.split():
        if find_spec(f"distcap.cli.{name}"):
            app.command(name.rstrip("_"))(getattr(import_module(f"distcap.cli.{name}"), name))
    return app


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(f"warning: {redacted(record.getMessage())}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    handler = _Warnings(logging.WARNING)
    logging.getLogger("distcap").addHandler(handler)
    try:
        build_app()(arguments, prog_name="distcap")
    except DistcapError as error:
        warn(f"error: {redacted(str(error))}")
        sys.exit(error.exit_code)
    finally:
        logging.getLogger("distcap").removeHandler(handler)
    sys.exit(0)
