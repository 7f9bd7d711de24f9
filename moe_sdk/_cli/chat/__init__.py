"""`moe-sdk chat`. Its parts are imported on use, so that other commands start quickly."""

import sys
from typing import Annotated

import typer

from moe_sdk._cli import common
from moe_sdk._cli.common import ChatOptions
from moe_sdk._cli.config import is_given, with_model_options
from moe_sdk._cli.output import errors, harmless


@with_model_options
def chat(
    context: typer.Context,
    model: common.ModelOptions,
    options: ChatOptions,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="A conversation to open or start, saved after each turn."
        ),
    ] = None,
    show_list: Annotated[bool, typer.Option("--list", help="List saved conversations.")] = False,
    delete: Annotated[
        str | None, typer.Option(metavar="NAME", help="Delete a saved conversation.")
    ] = None,
) -> None:
    """Chat in the terminal. Type /help there for its commands."""
    from moe_sdk._cli.chat import loop, store

    if (name is not None) + show_list + (delete is not None) > 1:
        raise typer.BadParameter("give only one of NAME, --list and --delete")
    if delete is not None:
        store.delete(delete)
    elif show_list:
        if not (lines := store.listing()):
            errors.print("No conversation is saved. `moe-sdk chat NAME` starts one.")
        sys.stdout.writelines(f"{harmless(line)}\n" for line in lines)
    else:
        new_system = is_given(context, "system")
        raise typer.Exit(loop.start(model, options, name, new_system=new_system))
