"""Uses a model from code that is not async, and from several threads.

python examples/synchronous.py [MODEL]

The event loop runs on a thread of its own. Models and sessions belong to it, so every call goes
through the portal, even one that is not async.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from anyio.from_thread import BlockingPortal, start_blocking_portal

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def reply_to(portal: BlockingPortal, model: moe_sdk.Model, prompt: str) -> Iterator[str]:
    stream = portal.call(lambda: model.session().stream(prompt, max_tokens=60))

    async def next_token() -> moe_sdk.Token | None:
        return await anext(stream, None)

    with portal.wrap_async_context_manager(stream):
        while token := portal.call(next_token):
            yield token.text


def main(source: str) -> None:
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(moe_sdk.load(source, memory="4GiB")) as model,
    ):
        for text in reply_to(portal, model, "Why is the sky blue?"):
            print(text, end="", flush=True)
        print()

        prompts = [f"Name a {thing}." for thing in ("river", "bird", "metal")]
        with ThreadPoolExecutor() as threads:  # their replies share steps
            for reply in threads.map(lambda each: "".join(reply_to(portal, model, each)), prompts):
                print(reply)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
