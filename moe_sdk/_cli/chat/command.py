"""The command's arguments. The rest is imported on use, so that other commands start quickly."""

import sys
from typing import Annotated

import typer

from moe_sdk._cli import common
from moe_sdk._cli.bars import errors
from moe_sdk._cli.chat.options import ChatOptions
from moe_sdk._cli.output import harmless


@common.with_model_options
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
    from moe_sdk._cli.chat import start, store

    if (name is not None) + show_list + (delete is not None) > 1:
        raise typer.BadParameter("give only one of NAME, --list and --delete")
    if delete is not None:
        store.delete(delete)
    elif show_list:
        if not (lines := store.listing()):
            errors.print("No conversation is saved. `moe-sdk chat NAME` starts one.")
        sys.stdout.writelines(f"{harmless(line)}\n" for line in lines)
    else:
        new_system = common.is_given(context, "system")
        raise typer.Exit(start.start(model, options, name, new_system=new_system))
