"""How much longer a reply takes when the application blocks the event loop between tokens.

    python benchmarks/overlap.py [MODEL]

The engine runs ahead while the application works, so the ratios should stay near 1.
"""

import statistics
import sys
import time

import anyio

import moe_sdk

TOKENS = 128
ROUNDS = 7
# After every so many tokens, sleep for this many tokens' time.
PATTERNS = {"half a token after each": (1, 0.5), "four tokens after every eighth": (8, 4.0)}


async def reply_seconds(model: moe_sdk.Model, every: int = 1, sleep_seconds: float = 0) -> float:
    """From a prompt that is already evaluated to the reply's last token."""
    session = model.session(sampling=moe_sdk.Sampling(seed=1))
    session.add("user", "Tell me a long story.")
    await session.prefill()
    started = time.perf_counter()
    count = 0
    async for token in session.stream(max_tokens=TOKENS, ignore_eos=True):
        count += 1
        if sleep_seconds and count % every == 0 and token.finish_reason is None:
            time.sleep(sleep_seconds)
    return time.perf_counter() - started


async def main(source: str) -> None:
    async with moe_sdk.load(source) as model:
        await reply_seconds(model)
        for name, (every, tokens) in PATTERNS.items():
            ratios = []
            for _ in range(ROUNDS):
                plain = await reply_seconds(model)
                ratios.append(await reply_seconds(model, every, tokens * plain / TOKENS) / plain)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"  {name:<32}{statistics.median(ratios):.2f} times ({spread})")


if __name__ == "__main__":
    for backend in ("asyncio", "trio"):
        print(backend)
        default = "ibm-granite/granite-3.1-1b-a400m-instruct"
        anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else default, backend=backend)
