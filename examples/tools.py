"""An agent in a page: a typed function as a tool, and an answer that fits a Pydantic model.

python examples/tools.py [MODEL]
"""

import sys
from typing import Literal

import anyio
import pydantic

import moe_sdk

TEMPERATURES = {"Lisbon": 19, "Oslo": -4}


def get_temperature(city: Literal["Lisbon", "Oslo"]) -> int:
    """Gives a city's temperature now, in degrees Celsius."""
    return TEMPERATURES[city]


class Advice(pydantic.BaseModel, extra="forbid"):
    celsius: int = pydantic.Field(ge=-90, le=60)
    wear: Literal["shirt", "jacket", "coat"]


async def main(source: str) -> None:
    async with moe_sdk.load(source, structured_output=True) as model:
        session = model.session(tools=[get_temperature], reasoning=False)
        reply = await session.generate("How cold is it in Oslo?", tool_choice=get_temperature)
        for call in reply.tool_calls:
            try:
                result = await call.run()
            except moe_sdk.MoeError as error:  # the model can read what it got wrong
                result = str(error)
            print(f"{call.name}({call.arguments}) = {result}")
            session.add("tool", result, tool_call_id=call.id)

        prompt = "Give that temperature, and what to wear, as JSON."
        reply = await session.generate(prompt, response_format=Advice, tool_choice="none")
        print(repr(reply.parsed))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct")
