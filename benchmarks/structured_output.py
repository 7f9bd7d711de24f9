"""What a schema costs in decoding speed, against free replies to the same prompt.

python -m benchmarks.structured_output [MODEL]
"""

import statistics
import sys
import time
from typing import Any

import anyio

import moe_sdk

ROUNDS = 5
TOKENS = 96
PROMPT = "List twenty cities as a JSON array of objects with a name, a population and a landmark."
CITY = {"name": {"type": "string"}, "population": {"type": "integer"}}
CITY |= {"landmark": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": CITY, "required": list(CITY)},
}


async def tokens_per_second(model: moe_sdk.Model, form: dict[str, Any] | None) -> float:
    session = model.session(sampling=moe_sdk.Sampling(seed=0), reasoning=False)
    stream = session.stream(PROMPT, response_format=form, max_tokens=TOKENS)
    times = [time.perf_counter() async for _ in stream]
    return (len(times) - 1) / (times[-1] - times[0])


async def main(source: str) -> None:
    async with moe_sdk.load(source, structured_output=True) as model:
        rounds = [
            (await tokens_per_second(model, None), await tokens_per_second(model, SCHEMA))
            for _ in range(ROUNDS)
        ]
    free, held = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"free {free:.1f} tokens/s, with a schema {held:.1f}: {ratio:.2f} times as fast")


if __name__ == "__main__":
    default = "ibm-granite/granite-3.1-1b-a400m-instruct"
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else default)
