"""The `moe-sdk` command. Results go to stdout; progress and errors go to stderr."""

import sys

import typer

from moe_sdk import MoeError
from moe_sdk._cli.bench import bench
from moe_sdk._cli.chat.command import chat
from moe_sdk._cli.inspect import inspect
from moe_sdk._cli.output import tolerate_any_text
from moe_sdk._cli.pack import pack
from moe_sdk._cli.run import run
from moe_sdk._cli.serve import serve

app = typer.Typer(
    help="Run mixture-of-experts language models on a desktop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run)
app.command()(chat)
app.command()(serve)
app.command()(inspect)
app.command()(pack)
app.command()(bench)


def main() -> None:
    tolerate_any_text()
    try:
        app(prog_name="moe-sdk")
    except (MoeError, ValueError) as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(1 if isinstance(error, MoeError) else 2)
