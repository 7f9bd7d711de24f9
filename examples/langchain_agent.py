"""A LangChain loop that runs the model's tool calls and streams its answer.

python examples/langchain_agent.py [MODEL]

It needs `pip install ".[langchain]"`. Only the line with `ChatMoe` is particular to it.
"""

import sys

from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.tools import tool

from moe_sdk.integrations.langchain import ChatMoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEMPERATURES = {"Oslo": 4, "Lisbon": 19, "Cairo": 31}
MOST_TURNS = 4


@tool
def get_temperature(city: str) -> str:
    """Gets the current temperature in a city."""
    if city not in TEMPERATURES:
        return f"There is no station in {city}."
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


def main(source: str) -> None:
    chat = ChatMoe(source, memory="4GiB", temperature=0, max_tokens=200)
    with_tools = chat.bind_tools([get_temperature])
    messages: list[BaseMessage] = [HumanMessage("What is the temperature in Lisbon?")]
    for _ in range(MOST_TURNS):
        reply = AIMessageChunk(content="")
        for chunk in with_tools.stream(messages):
            print(chunk.text, end="", flush=True)
            assert isinstance(chunk, AIMessageChunk)
            reply += chunk
        messages.append(reply)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            print(f"[{call['name']} {call['args']}]")
            messages.append(get_temperature.invoke(call))
    print()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
