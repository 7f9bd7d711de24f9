"""A drafter of the application's own, which knows the keys of the JSON that it asks for.

python examples/own_drafter.py [MODEL]
"""

import sys
from collections.abc import Sequence

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
KEYS = ["country_name", "capital_city", "official_language", "currency_name", "largest_river"]


class KeyDrafter:
    """After a value's closing quote, the next key is due."""

    def __init__(self, tokenizer: moe_sdk.Tokenizer, keys: list[str], start: int) -> None:
        self._tokenizer = tokenizer
        self._keys = keys
        self._start = start

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        reply = self._tokenizer.decode(tokens[self._start :])
        missing = [key for key in self._keys if f'"{key}"' not in reply]
        if not missing or not reply.endswith(("{", '",')):
            return []
        return (await self._tokenizer.encode(f'\n  "{missing[0]}": "'))[:limit]


def show(step: moe_sdk.Verification) -> None:
    print(f"[{step.accepted} of {len(step.proposed)}]", end="")


async def main(source: str) -> None:
    async with moe_sdk.load(source, memory="4GiB") as model:
        if model.tokenizer is None:
            sys.exit("the model has no tokenizer")
        session = model.session(sampling=moe_sdk.Sampling(temperature=0))
        session.add("user", f"Describe France as a JSON object with the keys {', '.join(KEYS)}.")
        await session.prefill()

        drafter = KeyDrafter(model.tokenizer, KEYS, start=len(session.tokens))
        stream = session.stream(drafter=drafter, draft_length=12, on_verify=show, max_tokens=120)
        async for token in stream:
            print(token.text, end="", flush=True)
        print(f"\n{session.stats().generated_tokens} tokens in {model.stats().steps} steps")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)
