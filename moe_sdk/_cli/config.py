"""The user's config file: defaults for all models, and a section for each."""

import codecs
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from moe_sdk._base.validate import expanded
from moe_sdk._checkpoints import gguf, writing
from moe_sdk._cli import folders, settings
from moe_sdk._cli.settings import Settings
from moe_sdk._cli.text_input import decoded
from moe_sdk._sidecar.layout import Encoding

_SECTION_HINT = 'a model\'s section is written [models."NAME"], with the quotes'
_KEYWORDS = ("auto", "none", "ngram", "head", *get_args(Encoding))


def _anchored(source: str, folder: Path) -> str:
    """Absolute if it names something in the folder; else it may be a Hub id, and stays."""
    path = folder / expanded(source)
    return str(path) if os.path.lexists(path) or source.startswith(".") else source


def _identity(source: str, folder: Path) -> object:
    """Equal for all spellings of one model."""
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
        found = settings.checked(table)
    except (ValueError, TypeError) as error:
        where = "" if section is None else f' [models."{section}"]:'
        raise ValueError(f"{path}:{where} {error}") from None
    for name in found.keys() & {"model", "sidecar", "draft_head", "draft"}:
        if found[name].startswith("text:"):
            found[name] = f"text:{path.parent / expanded(found[name][5:])}"
        elif found[name] not in _KEYWORDS:
            found[name] = _anchored(found[name], path.parent)
    return found


def _with_values(text: str, section: str, values: Settings) -> str | None:
    """None if no edit gives exactly that: a new header can capture the keys that follow it."""
    import tomlkit  # which only tuning needs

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
        default = folders.config_folder() / "config.toml"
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
        return settings.layered(self.general, *own)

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
