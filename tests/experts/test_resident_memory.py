"""The process's own size, as the system counts it."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import tiny

BUDGET = 180 << 20
PROGRAM = """
import anyio, hashlib, json, pathlib, re, sys
import moe_sdk

def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", status)[1])

async def main():
    before = peak()
    async with moe_sdk.load(sys.argv[1], **json.loads(sys.argv[2])) as model:
        logits = await model.logits([token % 250 for token in range(1100)], start=1090)
        session = model.session(sampling=moe_sdk.Sampling(seed=1))
        reply = await session.generate("Hi", max_tokens=30, ignore_eos=True)
        digest = hashlib.sha256(logits.tobytes() + reply.text.encode()).hexdigest()
        print(json.dumps([digest, model.plan.expert_bytes, before, peak()]))

anyio.run(main, backend=sys.argv[3])
"""


def run(file, backend, **options):
    command = [sys.executable, "-c", PROGRAM, file, json.dumps(options), backend]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    reference = tiny.granite(
        hidden_size=256,
        num_attention_heads=8,
        num_hidden_layers=8,
        num_local_experts=64,
        num_experts_per_tok=2,
        intermediate_size=512,
    )
    yield tiny.save_gguf(reference, folder / "model.gguf")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def eager_digest(large_file):
    return run(large_file, "asyncio", experts="eager")[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("io", ["auto", "buffered", "mmap"])
def test_a_model_four_times_the_budget_stays_within_it(large_file, eager_digest, io, anyio_backend):
    digest, expert_bytes, before, peak = run(large_file, anyio_backend, memory=BUDGET, io=io)
    assert expert_bytes >= 4 * BUDGET
    assert digest == eager_digest
    assert peak <= BUDGET + (150 << 20)
    assert peak - before > BUDGET / 2, "the cache never filled, so the test shows nothing"
