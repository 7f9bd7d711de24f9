"""Uses a model from code that is not async, and from several threads.

python examples/synchronous.py [MODEL]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(source: str) -> None:
    with moe_sdk.sync.load(source, memory="4GiB") as model:
        for token in model.session().stream("Why is the sky blue?", max_tokens=60):
            print(token.text, end="", flush=True)
        print()

        def name(thing: str) -> str:
            return model.session().generate(f"Name a {thing}.", max_tokens=60).text

        with ThreadPoolExecutor() as threads:  # their replies share steps
            for reply in threads.map(name, ("river", "bird", "metal")):
                print(reply)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
