"""No awaited call holds the event loop, or the GIL, for more than 20 ms."""

import ctypes
import gc
import sys
import time

import anyio
import pytest

import moe_sdk
from tests.support import tiny
from tests.support.sessions import raw_session
from tests.support.stalls import longest_stall

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

LONGEST_STALL_SECONDS = 0.020
MEGABYTE = "the thing in the north, 日本語 and more; " * 25_000
FIELD = {"type": "array", "items": {"type": "string", "maxLength": 50}}
LARGE_SCHEMA = {"properties": {f"field_{n}": FIELD | {"maxItems": n} for n in range(300)}}


@pytest.fixture(autouse=True)
def _without_pytests_objects():
    """A full collection over all that the other tests have left would be a stall of theirs."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


async def compute():
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass


async def block():
    time.sleep(0.05)


async def hold_the_gil_in_a_thread():
    await anyio.to_thread.run_sync(ctypes.PyDLL(None).usleep, 100_000)


@pytest.mark.slow
@pytest.mark.parametrize("stall", [compute, block, hold_the_gil_in_a_thread])
async def test_the_ticker_notices_a_stall(stall):
    assert await longest_stall(stall, own=True) > LONGEST_STALL_SECONDS


async def life_of_a_model(runtime, folder, file):
    """The longest stall of each stage."""
    held = {}

    async def load():
        held["model"] = await runtime.load(folder, structured_output=True)

    async def refuse_a_megabyte():
        with pytest.raises(moe_sdk.ContextOverflowError):
            await model.session().generate(MEGABYTE)

    stalls = {"load": await longest_stall(load, own=True)}
    model = held["model"]
    session = raw_session(model, tiny.random_ids(1500))
    stages = {
        "encode": lambda: model.tokenizer.encode(MEGABYTE),
        "render": refuse_a_megabyte,
        "prefill": session.prefill,
        "decode": lambda: session.generate(max_tokens=50, ignore_eos=True, logprobs=5),
        "schema": lambda: model.session().generate(
            "Go", response_format=LARGE_SCHEMA, max_tokens=9
        ),
        "save": lambda: session.save(file),
        "restore": lambda: model.restore(file),
        "logits": lambda: model.logits(tiny.random_ids(600)),
        "close": model.aclose,
    }
    return stalls | {name: await longest_stall(work, own=True) for name, work in stages.items()}


async def test_no_stage_of_a_models_life_stalls_the_loop(large_folder, tmp_path):
    async with moe_sdk.Runtime() as runtime:
        stalls = await life_of_a_model(runtime, large_folder, tmp_path / "saved.safetensors")
    assert {name: stall for name, stall in stalls.items() if stall >= LONGEST_STALL_SECONDS} == {}
