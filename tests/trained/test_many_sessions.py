"""A bot's load on the default model."""

import json
import subprocess
import sys

import pytest

BOT = """
import anyio, json, resource, sys, moe_sdk
SYSTEM = " ".join(f"Rule {n}: be kind." for n in range(140))
UNIT = 1 if sys.platform == "darwin" else 1024
async def main():
    async with moe_sdk.load(sys.argv[1], memory="3GiB") as model:
        sessions = [model.session(system=SYSTEM) for _ in range(500)]
        async with anyio.create_task_group() as tasks:
            for n, session in enumerate(sessions):
                tasks.start_soon(lambda s=session, n=n: s.generate(f"{n}?", max_tokens=2))
        print(json.dumps({
            "system": len(await model.tokenizer.encode(SYSTEM)),
            "evaluated": [session.stats().evaluated_tokens for session in sessions],
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * UNIT,
        }))
anyio.run(main)
"""


@pytest.mark.granite
@pytest.mark.timeout(900)
def test_five_hundred_sessions_evaluate_their_system_prompt_once_within_the_budget(granite):
    done = subprocess.run([sys.executable, "-c", BOT, granite], capture_output=True, check=True)
    result = json.loads(done.stdout)
    *others, first = sorted(result["evaluated"])
    assert first > result["system"] >= 1000
    assert others[-1] <= 12
    assert result["peak"] <= (3 << 30) + (150 << 20)
