"""The options that commands share: how a model is loaded, and how a reply is drawn and shown."""

import dataclasses
import re
from typing import Annotated, Any, Literal, get_args

import typer

import moe_sdk
from moe_sdk._cli.text_input import argument_text
from moe_sdk._text.messages import Effort
from moe_sdk._types.load_options import Backend, CachePolicy, ExpertMode, IoMode, KvDtype

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Source = Annotated[
    str, typer.Option("--model", "-m", help="A folder, a .gguf file, or owner/repo[:QUANTIZATION].")
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the usable cores.")]
ConfigFile = Annotated[
    str | None,
    typer.Option(
        envvar="MOE_SDK_CONFIG",
        metavar="FILE",
        help="Defaults for these options. Default: ~/.config/moe-sdk/config.toml.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def device_indices(name: str, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+)*\s*", text):
        raise ValueError(f"{name} must be indices such as 0,1, not {text!r}")
    return [int(index) for index in text.split(",")]


def _option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Loading")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `moe_sdk.load`, as options."""

    model: Source = DEFAULT_MODEL
    config: ConfigFile = None
    threads: Threads = None
    memory: Annotated[str | None, _option("A budget such as 12GiB. Default: what is free.")] = None
    backend: Annotated[Backend, _option("auto uses a GPU where it is faster.")] = "cpu"
    devices: Annotated[str | None, _option("Vulkan devices, such as 0,1. Default: the GPUs.")] = (
        None
    )
    device_memory: Annotated[str | None, _option("For Experts on GPUs. Default: the rest.")] = None
    isa: Annotated[str | None, _option("Force an instruction set. Default: the fastest.")] = None
    context_length: Annotated[int | None, _option("Default: as much as fits.")] = None
    kv_dtype: Annotated[KvDtype, _option("How keys and values are cached.")] = "f16"
    experts: Annotated[ExpertMode, _option("When Experts are read.")] = "auto"
    expert_cache: Annotated[str | None, _option("A size. Default: what the budget leaves.")] = None
    cache_policy: Annotated[CachePolicy, _option("Which Experts stay.")] = "frequency"
    io: Annotated[IoMode, _option("How weights are read.")] = "auto"
    sidecar: Annotated[str, _option("auto, none, lossless, mxfp4, q8_0, or a path.")] = "auto"
    draft_head: Annotated[str, _option("auto, none, or a DFlash checkpoint.")] = "auto"

    def keywords(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if key not in ("model", "config")}
        if self.devices is not None:
            given["devices"] = device_indices("--devices", self.devices)
        return given | {name: None for name in ("sidecar", "draft_head") if given[name] == "none"}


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions(GenerationOptions):
    metrics: Annotated[
        bool, typer.Option(help="Show speed, cache hits and disk reads.", rich_help_panel="Display")
    ] = False
