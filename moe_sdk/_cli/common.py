"""The options that commands share, and how the config file fills those that are left out."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from moe_sdk._cli import settings
from moe_sdk._cli.config import Config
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
            given["devices"] = settings.device_indices("--devices", self.devices)
        return given | {name: None for name in ("sidecar", "draft_head") if given[name] == "none"}


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the user typed the option, even with its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _configured(context: typer.Context, values: dict[str, Any]) -> settings.Settings:
    given = {name: value for name, value in values.items() if is_given(context, name)}
    # Tuning makes the file that it is given.
    config = Config.read(values["config"], missing_ok=values.get("tune", False))
    source = (config.general | given).get("model", DEFAULT_MODEL)
    return settings.layered(config.settings_of(source), given)


def _filled(group: Any, chosen: settings.Settings) -> object:
    names = (field.name for field in dataclasses.fields(group))
    return group(**{name: chosen[name] for name in names if name in chosen})


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of ModelOptions, and of any other dataclass that the command takes,
    in place of those parameters. Fields whose flags are left out come from the config file."""
    own = inspect.signature(command).parameters
    plain = [name for name in own if not dataclasses.is_dataclass(own[name].annotation)]
    groups = {name: own[name].annotation for name in own if name not in plain}

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        chosen = _configured(values["context"], values)
        filled = {name: _filled(group, chosen) for name, group in groups.items()}
        command(**filled, **{name: values[name] for name in plain})

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = {"context": inspect.Parameter("context", keyword, annotation=typer.Context)}
    parameters |= {name: own[name].replace(kind=keyword) for name in plain}
    for group in groups.values():
        parameters |= inspect.signature(group).parameters
    expanded.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    expanded.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return expanded
