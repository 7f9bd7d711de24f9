"""Streams a reply from the installed package, and reports on it as JSON."""

import json
import sys

import anyio
import tokenizers

import moe_sdk


async def refusal(isa):
    try:
        async with moe_sdk.Runtime(threads=1, isa=isa):
            return None
    except moe_sdk.BackendError as error:
        return str(error)


async def main(folder, prompt, count):
    async with moe_sdk.load(folder, threads=2) as model:
        greedy = moe_sdk.Sampling(temperature=0)
        stream = model.session().stream(prompt, sampling=greedy, max_tokens=int(count))
        tokens = [token async for token in stream]
        return {
            "package": moe_sdk.__file__,
            "tokenizers": tokenizers.__version__,
            "isa": model.plan.isa,
            "offered": model.plan.hardware.instruction_sets,
            "refusals": {isa: await refusal(isa) for isa in ("avx2", "avx512")},
            "ids": [token.id for token in tokens],
            "text": "".join(token.text for token in tokens),
        }


json.dump(anyio.run(main, *sys.argv[1:]), sys.stdout)
