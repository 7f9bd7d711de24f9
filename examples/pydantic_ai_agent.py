"""A pydantic-ai agent that calls a tool and returns a validated object.

python examples/pydantic_ai_agent.py [MODEL]

It needs `pip install ".[pydantic-ai]"`. Only the line with `MoeModel` is particular to it.
"""

import sys

from pydantic import BaseModel
from pydantic_ai import Agent

from moe_sdk.integrations.pydantic_ai import MoeModel

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEMPERATURES = {"Oslo": 4, "Lisbon": 19, "Cairo": 31}


class Report(BaseModel):
    """The weather that was looked up."""

    city: str
    celsius: int


def get_temperature(city: str) -> str:
    """Gets the current temperature in a city.

    Args:
        city: The name of the city.
    """
    if city not in TEMPERATURES:
        return f"There is no station in {city}."
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


def main(source: str) -> None:
    model = MoeModel(source, memory="4GiB", settings={"temperature": 0, "max_tokens": 200})
    agent = Agent(model, tools=[get_temperature], output_type=Report)
    result = agent.run_sync("What is the temperature in Lisbon?")
    print(repr(result.output))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
