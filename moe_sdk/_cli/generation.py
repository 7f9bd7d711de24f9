"""The options that `run` and `chat` share: how a reply is drawn, and how it is shown."""

import dataclasses
from typing import Annotated, Any, Literal, get_args

import typer

import moe_sdk
from moe_sdk._cli.text_input import argument_text
from moe_sdk._text.messages import Effort

Reasoning = Literal["auto", "on", "off", Effort]
REASONING_LEVELS: tuple[Reasoning, ...] = get_args(Reasoning)

SAMPLING_FIELDS = tuple(
    field.name for field in dataclasses.fields(moe_sdk.Sampling) if field.name != "logit_bias"
)


def session_reasoning(level: Reasoning) -> Any:
    """As `Session.reasoning` takes it."""
    return {"auto": None, "on": True, "off": False}.get(level, level)


def _system(value: str | None) -> str | None:
    return value and argument_text("--system", value)


def _reply(**settings: Any) -> Any:
    return typer.Option(**settings, rich_help_panel="Replies")


def _switch(flags: str, text: str) -> Any:
    return typer.Option(flags, help=text, rich_help_panel="Display")


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    system: Annotated[str | None, _reply(help="A system message.", callback=_system)] = None
    max_tokens: Annotated[int | None, _reply(min=1, help="The most in a reply.")] = None
    stop: Annotated[list[str] | None, _reply(help="A stop string; may be repeated.")] = None
    reasoning: Annotated[
        Reasoning, _reply(metavar="LEVEL", help=f"One of {', '.join(REASONING_LEVELS)}.")
    ] = "auto"
    max_reasoning_tokens: Annotated[
        int | None, _reply(min=0, help="After this many, the model must answer.")
    ] = None
    hide_reasoning: Annotated[
        bool, _switch("--hide-reasoning/--show-reasoning", "Show only the answer.")
    ] = False
    stream: Annotated[bool, _switch("--stream/--no-stream", "Show a reply as it is written.")] = (
        True
    )
    draft: Annotated[
        str | None,
        _reply(help="ngram, head, text:FILE for an expected reply, a model, or none."),
    ] = None
    draft_length: Annotated[
        int | None, _reply(min=0, help="Default: follow the measured gain.")
    ] = None
    temperature: Annotated[float | None, _sampling("0 takes the most likely token.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling("Keep the tokens that reach this sum.")] = None
    min_p: Annotated[float | None, _sampling("Drop those below this share of the best.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Over the whole context.")] = None
    presence_penalty: Annotated[float | None, _sampling("Once for a token in the reply.")] = None
    frequency_penalty: Annotated[float | None, _sampling("For each use in the reply.")] = None
    seed: Annotated[int | None, _sampling("Default: a new one for each reply.")] = None

    def sampling(self) -> moe_sdk.Sampling:
        return moe_sdk.Sampling(**{name: getattr(self, name) for name in SAMPLING_FIELDS})

    def stream_keywords(self) -> dict[str, Any]:
        """All but the drafter, which needs a loaded model."""
        return {
            "sampling": self.sampling(),
            "max_tokens": self.max_tokens,
            "max_reasoning_tokens": self.max_reasoning_tokens,
            "stop": self.stop,
            "draft_length": self.draft_length,
        }
