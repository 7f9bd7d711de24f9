"""The SDK inside other people's programs: pytest-asyncio, Jupyter, FastAPI and mypy."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moe_sdk
from moe_sdk.testing import scripted

pytestmark = pytest.mark.integrations

FIXTURES = """
import pytest, pytest_asyncio, moe_sdk

async def says_something(model):
    assert len((await model.session().generate("Hi", max_tokens=3, ignore_eos=True)).tokens) == 3

@pytest_asyncio.fixture
async def entered():
    async with moe_sdk.load(FOLDER) as model:
        yield model

@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared():
    model = await moe_sdk.load(FOLDER)
    yield model
    await model.aclose()

@pytest.fixture(scope="session")
def plain():
    with moe_sdk.sync.load(FOLDER) as model:
        yield model

@pytest.mark.asyncio
@pytest.mark.parametrize("time", range(2))
async def test_function(entered, plain, time):
    await says_something(entered)
    assert plain.session().generate("Hi", max_tokens=1).tokens

@pytest.mark.asyncio
async def test_wrong_loop(shared):
    with pytest.raises(RuntimeError, match="another event loop"):
        await says_something(shared)

@pytest.mark.asyncio(loop_scope="session")
@pytest.mark.parametrize("time", range(2))
async def test_session(shared, time):
    await says_something(shared)
"""

TYPES = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type
import numpy as np
import moe_sdk

@dataclass
class City:
    name: str

async def use() -> None:
    model = await moe_sdk.load("a")
    session = model.session()
    reply: moe_sdk.Reply = await session.generate("a", stop=lambda text: text.endswith("."))
    assert_type(reply.usage.tokens_per_second, float)
    assert_type((await session.generate("a", response_format=City)).parsed, City)
    assert_type((await session.generate("a", response_format=list[City])).parsed, list[City])
    await session.generate("a", response_format=Literal["a", "b"])
    await session.generate("a", response_format=City | None)
    await session.generate("a", logits_processor=lambda tokens, logits: np.abs(logits))
    assert_type(await reply.tool_calls[0].run(), Any)
    assert_type(await session.score(["a"]), list[float])
    async with moe_sdk.testing.scripted(["a", moe_sdk.testing.call("f", x=1)]) as scripted:
        assert_type(scripted, moe_sdk.Model)

with moe_sdk.sync.load("a", threads=2) as model:
    session = model.session(system="a").fork()
    assert_type(session, moe_sdk.sync.Session)
    assert_type(session.generate("a", response_format=City).parsed, City)
    assert_type(session.count_tokens(), int)
    for token in session.stream("a", max_tokens=1):
        assert_type(token, moe_sdk.Token)
    session.stream("a", max_tokens="1")  # type: ignore[arg-type]
    moe_sdk.sync.load("a", thread=2)  # type: ignore[call-arg]
"""


def run(folder, *arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, check=False, env=os.environ | variables
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_pytest_asyncio_fixtures_of_each_scope(folder, tmp_path):
    (tmp_path / "test_app.py").write_text(f"FOLDER = {str(folder)!r}\n{FIXTURES}")
    scope = "asyncio_default_fixture_loop_scope=function"
    assert "5 passed in" in run(tmp_path, "pytest", "-q", "-W", "error", "-o", scope)


def test_mypy_infers_the_types_in_a_callers_code(tmp_path):
    (tmp_path / "app.py").write_text(TYPES)
    package = str(Path(moe_sdk.__path__[0]).parent)
    variables = {} if package.endswith("site-packages") else {"MYPYPATH": package}
    run(tmp_path, "mypy", "--strict", "--follow-imports=silent", "app.py", **variables)


def test_a_notebook_keeps_its_model_between_cells_and_through_an_interrupt(folder):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()

    def cell(code, on_output=lambda: None):
        outputs = []

        def note(message):
            if text := message["content"].get("text"):
                outputs.append(text)
                on_output()

        reply = client.execute_interactive(code, output_hook=note, timeout=60, stop_on_error=False)
        return reply["content"].get("ename") or "".join(outputs).strip()

    read = """
session, ids = model.session(sampling=moe_sdk.Sampling(seed=1)), []
{}for token in session.stream("Hi", ignore_eos=True, logits_processor=slow):
    ids.append(token.id)
    if len(ids) == 3:
        print("reading", flush=True)
"""
    try:
        cell("import moe_sdk, time\nslow = lambda _, logits: time.sleep(0.05) or logits")
        for module, wait, loop in (("moe_sdk", "await ", "async "), ("moe_sdk.sync", "", "")):
            assert cell(f"model = {wait}{module}.load({str(folder)!r})") == ""
            ended = cell(read.format(loop), manager.interrupt_kernel)
            assert ended in ("KeyboardInterrupt", "CancelledError")
            resume = f"ids += [token.id {loop}for token in session.stream(max_tokens=2)]"
            assert cell(f"{resume}\nprint(ids == [t.id for t in session.reply.tokens])") == "True"
            assert cell("await model.aclose()" if wait else "model.close()") == ""
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.filterwarnings("ignore:.*httpx")
def test_a_fastapi_lifespan_owns_a_model():
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.state.model = await scripted(["One.", "Two."])
        yield
        await app.state.model.aclose()

    app = FastAPI(lifespan=lifespan)

    @app.get("/")
    async def ask():
        return (await app.state.model.session().generate("Hi")).text

    with TestClient(app) as client:
        assert [client.get("/").json() for _ in range(2)] == ["One.", "Two."]
    assert repr(app.state.model).endswith("closed>")
