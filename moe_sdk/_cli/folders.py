"""Where the user's own files are, by the XDG Base Directory specification."""

import os
from pathlib import Path

from moe_sdk._base.validate import expanded


def _folder(variable: str, default: str) -> Path:
    chosen = expanded(os.environ.get(variable, ""))
    return (chosen if chosen.is_absolute() else expanded(default)) / "moe-sdk"


def config_folder() -> Path:
    return _folder("XDG_CONFIG_HOME", "~/.config")


def data_folder() -> Path:
    return _folder("XDG_DATA_HOME", "~/.local/share")
