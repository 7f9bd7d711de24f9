import os
import shutil
import signal
from pathlib import Path

import pytest
import transformers

import moe_sdk
from tests.support import chats, families, tiny

transformers.logging.disable_progress_bar()
# A background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _without_the_users_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        patch.delenv("MOE_SDK_CONFIG", raising=False)
        patch.delenv("PYTHONUNBUFFERED", raising=False)  # it hides faults of the commands
        yield


@pytest.fixture
def anyio_backend():
    """For tests of numerics and files. Those of tests/api run on trio too."""
    return "asyncio"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Granite with a tokenizer and a chat template."""
    return tiny.save(tiny.granite(), tmp_path_factory.mktemp("granite"))


@pytest.fixture
def spare_folder(folder, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def gguf_file(tmp_path):
    return tiny.save_gguf(tiny.granite(), tmp_path / "model.gguf")


@pytest.fixture
async def model(folder):
    async with moe_sdk.load(folder, threads=2) as loaded:
        yield loaded


@pytest.fixture
def script(monkeypatch):
    """Makes every reply consist of the given tokens, and then of end tokens."""
    return lambda tokens: chats.play(monkeypatch, [tokens])


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    """A tiny model that reasons between <think> tags, and calls tools in JSON."""
    return chats.save_chat_model(tmp_path_factory.mktemp("agent"), "json")


@pytest.fixture
async def agent_model(agent_folder):
    async with moe_sdk.load(agent_folder, threads=1) as loaded:
        yield loaded


@pytest.fixture
def say(monkeypatch):
    """Scripts the next replies of that model. The last repeats."""
    return lambda *texts: chats.play(monkeypatch, [chats.script_tokens("json", t) for t in texts])


def _from_peer(name):
    path = Path(os.environ.get("MOE_SDK_PEER", "~/.cache/moe-sdk-peer")).expanduser() / name
    if not path.is_dir():
        pytest.skip(f"{path} is missing: run benchmarks/setup_peer.sh")
    return path


@pytest.fixture(scope="session")
def peer():
    return _from_peer("models").parent


@pytest.fixture(scope="session")
def peer_source():
    return _from_peer("source")


FAMILIES = ["granite", *(pytest.param(name, marks=pytest.mark.slow) for name in families.SETTINGS)]


def pytest_collection_modifyitems(items):
    """The event loop has nothing to do with the family, so trio runs with one."""
    others = [name for name in ("granite", *families.SETTINGS) if name != "qwen3_5_moe"]

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        other_family = chosen.get("source") in others
        return not (chosen.get("anyio_backend") == "trio" and other_family)

    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session", params=FAMILIES)
def source(request, folder, tmp_path_factory):
    """The folder of a tiny model of each family."""
    if request.param == "granite":
        return folder
    made = tmp_path_factory.mktemp(request.param)
    families.save_official(request.param, made)
    return made


@pytest.fixture
async def any_model(source):
    async with moe_sdk.load(source, threads=2) as loaded:
        yield loaded
