import json
import random
import secrets
import shutil

import huggingface_hub.constants
import pytest

from moe_sdk._cli.common import DEFAULT_MODEL
from tests.cli.conftest import command, own_folders
from tests.support import chats, tiny

__all__ = ["command", "own_folders"]


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """A tiny model with the default one's family and markup."""
    folder = chats.save_chat_model(tmp_path_factory.mktemp("stand_in"), "granite")
    # So hot that it cannot go round in circles, and soon ends every reply and every string.
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 100}))
    return folder


@pytest.fixture(scope="session")
def stand_in_gguf(tmp_path_factory):
    return tiny.save_gguf(tiny.granite(), tmp_path_factory.mktemp("stand_in") / "model.gguf")


@pytest.fixture
def workspace(stand_in, stand_in_gguf, tmp_path, monkeypatch):
    """A working folder with each model and file that the manual names.

    A path wins over a Hub id of the same spelling, so the samples need no change.
    """
    here = tmp_path / "home"
    for source in (DEFAULT_MODEL, "owner/repo:Q4_K_M", "models/granite"):
        shutil.copytree(stand_in, here / source)
    for source in ("model.gguf", "models/qwen.gguf"):
        shutil.copy(stand_in_gguf, here / source)
    (here / "prompt.txt").write_text("Why is the sky blue?\n")
    (here / "city.json").write_text(json.dumps({"enum": ["Paris", "Oslo"]}))
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(here))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)  # the replies' seeds
    return here
