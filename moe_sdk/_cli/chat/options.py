"""The options of a chat. Its commands change some of them as it goes."""

import dataclasses
from typing import Annotated

import typer

from moe_sdk._cli.generation import GenerationOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions(GenerationOptions):
    metrics: Annotated[
        bool, typer.Option(help="Show speed, cache hits and disk reads.", rich_help_panel="Display")
    ] = False
