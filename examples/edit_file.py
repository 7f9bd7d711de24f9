"""Edits a source file, with its old text as the draft of the new. It prints the result.

python examples/edit_file.py [MODEL [FILE INSTRUCTION]]
"""

import sys
import time
from pathlib import Path

import anyio

import moe_sdk
from moe_sdk.drafting import PredictionDrafter

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILE = str(Path(__file__).with_name("stream.py"))
INSTRUCTION = "Rewrite this program so that the variable `session` is called `chat` everywhere."


async def main(source: str = MODEL, file: str = FILE, instruction: str = INSTRUCTION) -> None:
    old = f"```python\n{Path(file).read_text(encoding='utf-8')}```"
    async with moe_sdk.load(source, memory="4GiB") as model:
        if model.tokenizer is None:
            sys.exit("the model has no tokenizer")
        expected = await model.tokenizer.encode(old)
        session = model.session(sampling=moe_sdk.Sampling(temperature=0))
        session.add("user", f"{old}\n\n{instruction}")
        await session.prefill()

        started = time.perf_counter()
        stream = session.stream(drafter=PredictionDrafter(expected), max_tokens=2 * len(expected))
        async for token in stream:
            print(token.text, end="", flush=True)
        stats = session.stats()
        print(
            f"\n\n{stats.accepted_tokens} of {stats.generated_tokens} tokens came from the old "
            f"text; {stats.generated_tokens / (time.perf_counter() - started):.0f} tokens a second"
        )


if __name__ == "__main__":
    anyio.run(lambda: main(*sys.argv[1:]))
