"""What each type of KV cache costs Granite, against a float32 cache. -s shows the figures.

The cost depends much on the text, because a small error can send a token to another Expert.
"""

import importlib.metadata
import inspect
import sys
import textwrap
from pathlib import Path

import pytest

import moe_sdk
from tests.support.measures import mean_divergence

pytestmark = [pytest.mark.anyio, pytest.mark.granite, pytest.mark.timeout(900)]

POSITIONS = 1000
MOST_NATS = {"f16": 0.003, "q8": 0.012}


def texts():
    hub = importlib.metadata.distribution("huggingface_hub")
    return {
        "prose": Path(__file__).with_name("passage.txt").read_text(),
        "code": inspect.getsource(textwrap),
        "a licence": hub.read_text("licenses/LICENSE"),
        "a log": "".join(
            f"09:{line // 6:02}:{line * 7 % 60:02} INFO worker-{line % 3} GET /items/{line} 200\n"
            for line in range(100)
        ),
    }


async def logits_of_each(granite, kv_dtype):
    async with moe_sdk.load(granite, kv_dtype=kv_dtype) as model:
        ids = {name: await model.tokenizer.encode(text) for name, text in texts().items()}
        assert min(map(len, ids.values())) >= POSITIONS
        return {name: await model.logits(each[:POSITIONS]) for name, each in ids.items()}


@pytest.mark.parametrize("kv_dtype", MOST_NATS)
async def test_a_narrow_cache_stays_close_on_every_kind_of_text(granite, kv_dtype):
    expected, found = [await logits_of_each(granite, each) for each in ("f32", kv_dtype)]
    nats = {name: mean_divergence(expected[name], found[name]) for name in found}
    for name, logits in found.items():
        same = (expected[name].argmax(-1) == logits.argmax(-1)).mean()
        sys.stdout.write(f"\n{kv_dtype}, {name}: mean KL {nats[name]:.2g}, same top {same:.1%}")
    assert max(nats.values()) <= MOST_NATS[kv_dtype]
