"""Chat messages and calls, as both frameworks' models make and show them."""

import itertools
import json
from collections.abc import Sequence

import moe_sdk
from moe_sdk._text.messages import Message, is_system, with_one_system_message


def with_instructions(messages: Sequence[Message], instructions: Sequence[str]) -> list[Message]:
    """Joins these and the leading system messages into one, since many templates take no more."""
    leading = list(itertools.takewhile(is_system, messages))
    told = [*leading, *({"role": "system", "content": text} for text in instructions)]
    joined = with_one_system_message([message for message in told if message["content"]])
    return [*joined, *messages[len(leading) :]]


def assistant_message(
    text: str, reasoning: str, calls: Sequence[tuple[str | None, str, str]]
) -> Message:
    """Each call is its id, its name and the text of its arguments."""
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in calls
        ]
    return message


def arguments_text(call: moe_sdk.ToolCall) -> str:
    """For an invalid call, text that no framework can take for arguments.

    They mend JSON that was cut short and read nothing as `{}`, and would then run the tool with
    arguments that the model never gave. So text that could pass is quoted.
    """
    if call.arguments is not None:
        return json.dumps(call.arguments, ensure_ascii=False)
    could_pass = call.raw.lstrip()[:1] in ("", "{")
    return json.dumps(call.raw, ensure_ascii=False) if could_pass else call.raw
