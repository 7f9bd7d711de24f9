"""The options that commands share: how a model is loaded, and how a reply is drawn and shown."""

import dataclasses
import inspect
import re
from functools import partial
from typing import Annotated, Any, Literal, get_args

import typer

import moe_sdk
from moe_sdk._cli.text_input import argument_text
from moe_sdk._text.messages import Effort
from moe_sdk._types.load_options import (
    PREFIX_CACHE_SIZE,
    Backend,
    CachePolicy,
    ExpertMode,
    IoMode,
    KvDtype,
    LoadOptions,
)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Reasoning = Literal["auto", "on", "off", Effort]
REASONING_LEVELS: tuple[Reasoning, ...] = get_args(Reasoning)
SAMPLING_FIELDS = [f.name for f in dataclasses.fields(moe_sdk.Sampling) if f.name != "logit_bias"]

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


def in_panel(panel: str, text: str, *flags: str, **settings: Any) -> Any:
    """An option that `--help` shows under that heading."""
    return typer.Option(*flags, help=text, rich_help_panel=panel, **settings)


_load, _reply = partial(in_panel, "Loading"), partial(in_panel, "Replies")
_display, _sampling = partial(in_panel, "Display"), partial(in_panel, "Sampling")


def device_indices(name: str, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+)*\s*", text):
        raise ValueError(f"{name} must be indices such as 0,1, not {text!r}")
    return [int(index) for index in text.split(",")]


def session_reasoning(level: Reasoning) -> Any:
    """The value for `Session.reasoning`."""
    return {"auto": None, "on": True, "off": False}.get(level, level)


def _system(value: str | None) -> str | None:
    return value and argument_text("--system", value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `moe_sdk.load`, as options."""

    model: Source = DEFAULT_MODEL
    config: ConfigFile = None
    threads: Threads = None
    memory: Annotated[str | None, _load("A budget such as 12GiB. Default: what is free.")] = None
    backend: Annotated[Backend, _load("auto uses a GPU where it is faster.")] = "cpu"
    devices: Annotated[str | None, _load("Vulkan devices, such as 0,1. Default: the GPUs.")] = None
    device_memory: Annotated[str | None, _load("For Experts on GPUs. Default: the rest.")] = None
    isa: Annotated[str | None, _load("Force an instruction set. Default: the fastest.")] = None
    context_length: Annotated[int | None, _load("Default: as much as fits.")] = None
    kv_dtype: Annotated[KvDtype, _load("How keys and values are cached.")] = "f16"
    prefix_cache: Annotated[
        str | None, _load("A folder that keeps evaluated prompts, or none.", metavar="FOLDER")
    ] = None
    prefix_cache_size: Annotated[str, _load("The most that the folder takes.")] = PREFIX_CACHE_SIZE
    experts: Annotated[ExpertMode, _load("When Experts are read.")] = "auto"
    expert_cache: Annotated[str | None, _load("A size. Default: what the budget leaves.")] = None
    cache_policy: Annotated[CachePolicy, _load("Which Experts stay.")] = "frequency"
    io: Annotated[IoMode, _load("How weights are read.")] = "auto"
    sidecar: Annotated[str, _load("auto, none, lossless, mxfp4, q8_0, or a path.")] = "auto"
    draft_head: Annotated[
        str, _load("auto, none, or a head's path, Hub id, file name or kind.")
    ] = "auto"

    def keywords(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if key not in ("model", "config")}
        if self.devices is not None:
            given["devices"] = device_indices("--devices", self.devices)
        optional = ("prefix_cache", "sidecar", "draft_head")
        return given | {name: None for name in optional if given[name] == "none"}

    def runtime(self) -> moe_sdk.Runtime:
        keywords = self.keywords()
        return moe_sdk.Runtime(
            **{n: keywords[n] for n in inspect.signature(moe_sdk.Runtime).parameters}
        )

    def load_options(self) -> LoadOptions:
        given: dict[str, Any] = self.keywords() | {
            "source": self.model,
            "structured_output": False,
            "adapter": None,
        }
        return LoadOptions(
            **{each.name: given[each.name] for each in dataclasses.fields(LoadOptions)}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    system: Annotated[str | None, _reply("A system message.", callback=_system)] = None
    max_tokens: Annotated[int | None, _reply("The most in a reply.", min=1)] = None
    stop: Annotated[list[str] | None, _reply("A stop string; may be repeated.")] = None
    reasoning: Annotated[
        Reasoning, _reply(f"One of {', '.join(REASONING_LEVELS)}.", metavar="LEVEL")
    ] = "auto"
    max_reasoning_tokens: Annotated[
        int | None, _reply("After this many, the model must answer.", min=0)
    ] = None
    hide_reasoning: Annotated[
        bool, _display("Show only the answer.", "--hide-reasoning/--show-reasoning")
    ] = False
    stream: Annotated[bool, _display("Show a reply as it is written.", "--stream/--no-stream")] = (
        True
    )
    draft: Annotated[
        str | None,
        _reply(
            "ngram, head, text:FILE for an expected reply, a model, or none. Default: any head."
        ),
    ] = None
    draft_length: Annotated[int | None, _reply("Default: follow the measured gain.", min=0)] = None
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
        """The keywords of `Session.stream`, except the drafter, which needs a loaded model."""
        return {
            "sampling": self.sampling(),
            "max_tokens": self.max_tokens,
            "max_reasoning_tokens": self.max_reasoning_tokens,
            "stop": self.stop,
            "draft_length": self.draft_length,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions(GenerationOptions):
    metrics: Annotated[bool, _display("Show speed, cache hits and disk reads.")] = False
