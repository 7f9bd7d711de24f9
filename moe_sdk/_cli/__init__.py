"""The `moe-sdk` command. Results go to stdout; progress, warnings and errors go to stderr."""

import logging
import sys

import typer

from moe_sdk import MoeError
from moe_sdk._cli import bench, chat, inspect, pack, run, serve
from moe_sdk._cli.output import tolerate_any_text, warnings

app = typer.Typer(
    help="Run mixture-of-experts language models on a desktop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (run.run, chat.chat, serve.serve, inspect.inspect, pack.pack, bench.bench):
    app.command()(_command)


def main() -> None:
    tolerate_any_text()
    logger = logging.getLogger("moe_sdk")
    logger.addHandler(warnings)
    try:
        app(prog_name="moe-sdk")
    except (MoeError, ValueError) as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(1 if isinstance(error, MoeError) else 2)
    finally:
        logger.removeHandler(warnings)
