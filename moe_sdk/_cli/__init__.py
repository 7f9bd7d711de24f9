"""The `moe-sdk` command. Results go to stdout; progress, warnings and errors go to stderr."""

import errno
import logging
import sys
from contextlib import suppress
from typing import Annotated
from warnings import filterwarnings

import typer

from moe_sdk import MoeError, __version__
from moe_sdk._cli import bench, chat, inspect, models, pack, run, serve
from moe_sdk._cli.output import drop_unwritable_text, tolerate_any_text, warnings

app = typer.Typer(
    help="Run mixture-of-experts language models on a desktop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (run.run, chat.chat, serve.serve, inspect.inspect, pack.pack, bench.bench):
    app.command()(_command)
for _name, _function in (("list", models.list_models), ("pull", models.pull), ("rm", models.rm)):
    app.command(_name)(_function)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        sys.stdout.write(f"moe-sdk {__version__}\n")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Takes the options that come before a command."""


def _cause(error: Exception) -> str:
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error)
    is_output = error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    place = "the output cannot be written" if is_output else error.filename
    return f"{place}: {error.strerror}" if place else error.strerror


def main() -> None:
    tolerate_any_text()
    logger = logging.getLogger("moe_sdk")
    logger.addHandler(warnings)
    # The library logs what it warns of, and the log is shown.
    filterwarnings("ignore", "response_format=")
    try:
        try:
            app(prog_name="moe-sdk")
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except (MoeError, ValueError, OSError) as error:
        with suppress(OSError, AttributeError):  # stderr may be full or closed too
            sys.stderr.write(f"error: {_cause(error)}\n")
        drop_unwritable_text()
        sys.exit(2 if isinstance(error, ValueError) else 1)
    finally:
        logger.removeHandler(warnings)
