"""The config file: the keys that it may hold, and how it fills the options that flags leave out.

A flag wins over the model's section, which wins over the keys at the top. The checks are plain
functions, because importing pydantic would slow the start of every command.
"""

import codecs
import difflib
import inspect
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self, TypeAlias, get_args

import typer

import moe_sdk
from moe_sdk._base import validate
from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import gguf, writing
from moe_sdk._cli.common import DEFAULT_MODEL, REASONING_LEVELS, SAMPLING_FIELDS, device_indices
from moe_sdk._cli.text_input import decoded
from moe_sdk._sidecar.layout import Encoding
from moe_sdk._types import load_options

Settings: TypeAlias = dict[str, Any]
"""The options' values by name, as their flags would give them."""


_SECTION_HINT = 'a model\'s section is written [models."NAME"], with the quotes'
_KEYWORDS = ("auto", "none", "ngram", "head", *get_args(Encoding))


def user_folder(variable: str, default: str) -> Path:
    """An XDG base directory, on every system. platformdirs would not find what users have stored:
    it has other folders on macOS and Windows, and ignores a variable that starts with "~"."""
    chosen = expanded(os.environ.get(variable, ""))
    return (chosen if chosen.is_absolute() else expanded(default)) / "moe-sdk"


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
    "prefix_cache": _word,
    "prefix_cache_size": _size,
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


def _checked(table: Mapping[str, Any]) -> Settings:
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


def _layered(*layers: Settings) -> Settings:
    """A later layer wins, and also removes the earlier keys that conflict with its own."""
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


def _anchored(source: str, folder: Path) -> str:
    """Makes a source absolute if it names something in the folder. Any other may be a Hub id."""
    path = folder / expanded(source)
    return str(path) if os.path.lexists(path) or source.startswith(".") else source


def _identity(source: str, folder: Path) -> object:
    """A value that is equal for all spellings of one model."""
    path = folder / expanded(source)
    try:
        if path.name == "config.json":
            path = path.parent
        elif path.suffix == ".gguf":
            path = path.with_name(gguf.first_name(path.name))
        status = path.stat()
    except (OSError, ValueError):
        return source.casefold()
    return status.st_dev, status.st_ino


def lasting_name(source: str) -> str:
    """A spelling of the model that does not depend on the working folder."""
    path = expanded(source)
    if not os.path.lexists(path):
        return source
    return str(path.resolve() if ".." in path.parts else path.absolute())


def _read(path: Path, *, missing_ok: bool) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError | NotADirectoryError):
            return b""
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None


def _table(path: Path, content: bytes) -> dict[str, Any]:
    text = decoded(str(path), content)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        cause = f"{error}: {line[:100]!r}" if line else str(error)
        if "\\" in line:
            cause += "; a path with backslashes needs 'single quotes'"
        elif line.startswith("[models.") and not line.startswith(('[models."', "[models.'")):
            cause += f"; {_SECTION_HINT}"
        raise ValueError(f"{path}: is not valid TOML: {cause}") from None


def _settings(path: Path, table: object, section: str | None = None) -> Settings:
    try:
        if not isinstance(table, dict):
            raise TypeError(f"it is not a section; {_SECTION_HINT}")
        for key, value in table.items():
            if isinstance(value, dict):
                raise TypeError(f"{key!r} is not a known section; {_SECTION_HINT}")
        if section is not None and "model" in table:
            raise ValueError("model must come before the first section")
        found = _checked(table)
    except (ValueError, TypeError) as error:
        where = "" if section is None else f' [models."{section}"]:'
        raise ValueError(f"{path}:{where} {error}") from None
    for name in found.keys() & {"model", "sidecar", "draft_head", "draft"}:
        if found[name].startswith("text:"):
            found[name] = f"text:{path.parent / expanded(found[name][5:])}"
        elif found[name] not in _KEYWORDS:
            found[name] = _anchored(found[name], path.parent)
    if found.get("prefix_cache", "none") != "none":
        found["prefix_cache"] = str(path.parent / expanded(found["prefix_cache"]))
    return found


def _with_values(text: str, section: str, values: Settings) -> str | None:
    """The text with those values set, or None if every edit would change other keys too."""
    import tomlkit  # only tuning needs it

    wanted = tomllib.loads(text)
    wanted.setdefault("models", {}).setdefault(section, {}).update(values)
    appended = f"{text.rstrip()}\n\n{tomlkit.dumps({'models': {section: values}})}".lstrip("\n")
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(appended) == wanted:
            return appended
    with suppress(ValueError):
        document: Any = tomlkit.parse(text)
        document["models"].setdefault(section, tomlkit.inline_table()).update(values)
        if tomllib.loads(edited := tomlkit.dumps(document)) == wanted:
            return edited
    return None


@dataclass(frozen=True, kw_only=True, slots=True)
class Config:
    """Whatever is wrong with the file raises a ValueError that names it."""

    path: Path
    general: Settings
    sections: dict[str, Settings]

    @classmethod
    def read(cls, chosen: str | None, *, missing_ok: bool = False) -> Self:
        """Only a file that was chosen has to exist."""
        default = user_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"
        path = expanded(chosen or default).absolute()
        return cls._parse(path, _read(path, missing_ok=missing_ok or not chosen))

    @classmethod
    def _parse(cls, path: Path, content: bytes) -> Self:
        table = _table(path, content)
        models = table.pop("models", {})
        if not isinstance(models, dict):
            raise ValueError(f"{path}: models is not a setting; {_SECTION_HINT}")
        sections = {name: _settings(path, each, name) for name, each in models.items()}
        return cls(path=path, general=_settings(path, table), sections=sections)

    def _sections_of(self, source: str) -> list[str]:
        wanted = _identity(source, Path())
        return [name for name in self.sections if _identity(name, self.path.parent) == wanted]

    def settings_of(self, source: str) -> Settings:
        own = (self.sections[name] for name in self._sections_of(source))
        return _layered(self.general, *own)

    def store(self, source: str, values: Settings) -> None:
        """Sets these keys of the model's section, and keeps the rest of the file as it is now."""
        content = _read(self.path, missing_ok=True)
        names = self._parse(self.path, content)._sections_of(source)
        text = decoded(str(self.path), content)
        section = names[-1] if names else lasting_name(source)
        if (changed := _with_values(text, section, values)) is None:
            raise ValueError(f"{self.path}: cannot be edited safely; {_SECTION_HINT}")
        newline = "\r\n" if b"\r\n" in content else "\n"
        encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
        edited = changed.replace("\n", newline).encode(encoding)
        target = self.path.resolve()  # a link into the user's dotfiles stays a link
        if target.exists() and not target.is_file():
            raise ValueError(f"{self.path}: cannot be written: it is not a regular file")
        try:
            with writing.replacing(target, len(edited)) as file:
                file.write(edited)
        except OSError as error:
            raise ValueError(f"{self.path}: cannot be written: {error.strerror}") from None


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the user typed the option, even with its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of ModelOptions, and of any other dataclass that the command takes,
    in place of those parameters. Fields whose flags are left out come from the config file."""
    own = inspect.signature(command).parameters
    plain = [name for name in own if not is_dataclass(own[name].annotation)]
    groups = {name: own[name].annotation for name in own if name not in plain}

    @wraps(command)
    def expanded(**values: Any) -> None:
        given = {name: value for name, value in values.items() if is_given(values["context"], name)}
        # --tune creates the file if it is missing.
        config = Config.read(values["config"], missing_ok=values.get("tune", False))
        source = (config.general | given).get("model", DEFAULT_MODEL)
        chosen = _layered(config.settings_of(source), given)
        filled = {
            name: group(**{f.name: chosen[f.name] for f in fields(group) if f.name in chosen})
            for name, group in groups.items()
        }
        command(**filled, **{name: values[name] for name in plain})

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = {"context": inspect.Parameter("context", keyword, annotation=typer.Context)}
    parameters |= {name: own[name].replace(kind=keyword) for name in plain}
    for group in groups.values():
        parameters |= inspect.signature(group).parameters
    expanded.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    expanded.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return expanded
