"""The keys of the config file: what each may hold, and how layers of them add up."""

import difflib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, get_args

import moe_sdk
from moe_sdk._base import validate
from moe_sdk._cli.generation import REASONING_LEVELS, SAMPLING_FIELDS
from moe_sdk._types import load_options

Settings: TypeAlias = dict[str, Any]
"""By the names of the options, and with the values that their flags would give."""


def device_indices(name: str, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+)*\s*", text):
        raise ValueError(f"{name} must be indices such as 0,1, not {text!r}")
    return [int(index) for index in text.split(",")]


def _devices(name: str, value: object) -> str:
    indices = device_indices(name, value) if isinstance(value, str) else value
    return ",".join(map(str, validate.indices(name, indices)))


def _size(name: str, value: object, least: int = 1) -> str:
    if not isinstance(value, str | int):
        raise TypeError(f"{name} must be a size such as '12GiB', not {value!r}")
    validate.size(name, value, least)
    return str(value)


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, with no quotes, not {value!r}")
    return value


def _word(name: str, value: object) -> str:
    if not (text := validate.text(name, value)):
        raise ValueError(f"{name} must not be empty")
    return text


def _words(name: str, value: object) -> list[str]:
    return [_word(name, each) for each in (value if isinstance(value, list) else [value])]


def _reasoning(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return validate.choice(name, value, REASONING_LEVELS)


def _sampling(name: str, value: Any) -> object:
    return getattr(moe_sdk.Sampling(**{name: value}), name)


CHECKS: Mapping[str, Callable[[str, Any], object]] = {
    "model": _word,
    "threads": partial(validate.integer, least=1),
    "memory": _size,
    "backend": partial(validate.choice, options=get_args(load_options.Backend)),
    "devices": _devices,
    "device_memory": partial(_size, least=0),
    "isa": _word,
    "context_length": partial(validate.integer, least=2),
    "kv_dtype": partial(validate.choice, options=get_args(load_options.KvDtype)),
    "experts": partial(validate.choice, options=get_args(load_options.ExpertMode)),
    "expert_cache": _size,
    "cache_policy": partial(validate.choice, options=get_args(load_options.CachePolicy)),
    "io": partial(validate.choice, options=get_args(load_options.IoMode)),
    "sidecar": _word,
    "draft_head": _word,
    "system": validate.text,
    "max_tokens": partial(validate.integer, least=1),
    "stop": _words,
    "reasoning": _reasoning,
    "max_reasoning_tokens": partial(validate.integer, least=0),
    "hide_reasoning": _switch,
    "stream": _switch,
    "draft": _word,
    "draft_length": partial(validate.integer, least=0),
    "metrics": _switch,
    **dict.fromkeys(SAMPLING_FIELDS, _sampling),
}


def checked(table: Mapping[str, Any]) -> Settings:
    """Raises ValueError or TypeError, which names the key."""
    settings: Settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in CHECKS:
            close = difflib.get_close_matches(name.lower(), [*CHECKS, "models"], n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(CHECKS)}"
            raise ValueError(f"{key!r} is not a setting; {hint}")
        if name in settings:
            raise ValueError(f"{name} is set twice")
        settings[name] = CHECKS[name](name, value)
    return settings


def layered(*layers: Settings) -> Settings:
    """A later layer wins, also over the other keys that could not go with its own."""
    merged: Settings = {}
    for layer in layers:
        overruled = {
            "devices": layer.get("backend") == "cpu",
            "device_memory": layer.get("backend") == "cpu",
            "expert_cache": layer.get("experts") == "eager",
            "experts": "expert_cache" in layer and merged.get("experts") == "eager",
            "system": layer.get("raw"),
        }
        merged = {name: value for name, value in merged.items() if not overruled.get(name)} | layer
    return merged
