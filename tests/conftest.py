"""The fixtures that every folder shares, and the rules that divide the tests into suites."""

import contextlib
import hashlib
import os
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path

# The threads of NumPy and torch spin while they wait, which a busy machine makes very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest
import pytest_timeout

import moe_sdk
from tests.support import chats, families, plain_llama, reference, tiny

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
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


@pytest.fixture(params=["numpy", pytest.param("transformers", marks=pytest.mark.reference)])
def oracle(request):
    """An independent implementation of Llama and Granite, with `logits` and `routes`."""
    return plain_llama if request.param == "numpy" else reference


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
async def agent():
    """Makes a model with these replies. `say` is for a model that is loaded from its files."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *replies: stack.enter_async_context(moe_sdk.testing.scripted(replies))


@pytest.fixture
def say(monkeypatch):
    """Scripts the next replies of that model. The last repeats."""
    return lambda *texts: chats.play(monkeypatch, [chats.script_tokens("json", t) for t in texts])


def _from_peer(name, config):
    path = Path(os.environ.get("MOE_SDK_PEER", "~/.cache/moe-sdk-peer")).expanduser() / name
    if not path.is_dir():
        # A suite that was asked for by name must not pass without running.
        give_up = pytest.fail if config.getoption("markexpr") in SUITES else pytest.skip
        give_up(f"{path} is missing: run benchmarks/setup_peer.sh")
    return path


@pytest.fixture(scope="session")
def peer(pytestconfig):
    return _from_peer("models", pytestconfig).parent


@pytest.fixture(scope="session")
def peer_source(pytestconfig):
    return _from_peer("source", pytestconfig)


FAMILIES = ["granite", *(pytest.param(name, marks=pytest.mark.slow) for name in families.SETTINGS)]
FOR_EVERY_FAMILY = ("test_families.py", "test_q8_cache.py", "test_verification.py")
FOR_EVERY_FAMILY += ("test_fork_and_rewind.py", "test_saving.py", "test_verifying.py")


# A test with several of these markers belongs to the first, so that no two suites share a test.
SUITES = ["peer", "granite", "package", "wheel", "default_model", "vulkan", "converter"]
SUITES += ["integrations", "trained", "reference", "slow"]


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="K/N", help="part K of each test's cases")


def _share_of(items, share):
    """Each test keeps one case at least. A hash deals them out, so that no parameter is fixed."""
    part, parts = map(int, share.split("/"))
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        cases[item.path, item.originalname].append(item)
    kept = {item for own in cases.values() for item in own[(part - 1) % len(own) :: parts]}
    return [item for item in items if item in kept]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    others = [name for name in ("granite", *families.SETTINGS) if name != "qwen3_5_moe"]
    asked = config.getoption("markexpr")

    def is_wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        # The event loop has nothing to do with the family, so trio runs with one.
        if chosen.get("anyio_backend") == "trio" and chosen.get("source") in others:
            return False
        if chosen.get("source") in families.RECOMBINED and item.path.name not in FOR_EVERY_FAMILY:
            return False
        return asked not in SUITES or asked == next(filter(item.get_closest_marker, SUITES), asked)

    items[:] = _share_of([*filter(is_wanted, items)], config.getoption("share"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """pytest-timeout stops its timer at a failure, and then a teardown could hang for ever."""
    item.ihook.pytest_timeout_cancel_timer(item=item)
    settings = pytest_timeout.get_env_settings(item.config)
    if settings.timeout:
        item.ihook.pytest_timeout_set_timer(item=item, settings=settings)


def pytest_collection_finish(session):
    """A test that needs torch but lacks the marker fails even where torch is installed."""
    if not any(item.get_closest_marker("reference") for item in session.items):
        sys.modules.update(torch=None, transformers=None)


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
