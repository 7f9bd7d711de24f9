"""DeepSeek-V4's chats. Its checkpoint has a script in place of a template, which is never run.

The fixed wording below is part of the format: the model was trained on it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from moe_sdk import ir

_BAR = "\uff5c"
_DSML = f"{_BAR}DSML{_BAR}"
_BEGIN, _END = (f"<{_BAR}{edge}\u2581of\u2581sentence{_BAR}>" for edge in ("begin", "end"))
_USER, _ASSISTANT = f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>"
_THINKING = ir.Thinking(gap="")
_JSON_PARAMETER = f'<{_DSML}parameter name="{{name}}" string="false">'
_CALLS = ir.TaggedCalls(
    start=f"<{_DSML}tool_calls>",
    end=f"</{_DSML}tool_calls>",
    function=(f'<{_DSML}invoke name="{{name}}">', f"</{_DSML}invoke>"),
    parameter=(f'<{_DSML}parameter name="{{name}}" string="true">', f"</{_DSML}parameter>"),
    json_parameter=_JSON_PARAMETER,
    shares_block=True,
    lead="\n\n",
)

_MOST_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n"
)
_BEFORE_TOOLS = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<{_DSML}tool_calls>" block like the following:

<{_DSML}tool_calls>
<{_DSML}invoke name="$TOOL_NAME">
<{_DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{_DSML}parameter>
...
</{_DSML}invoke>
<{_DSML}invoke name="$TOOL_NAME2">
...
</{_DSML}invoke>
</{_DSML}tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
_AFTER_TOOLS = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke "
    "tool calls.\n"
)

_Json = Mapping[str, Any]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parameter(name: str, value: object) -> str:
    opening, closing = _CALLS.parameter
    if isinstance(value, str):
        return opening.format(name=name) + value + closing
    return _JSON_PARAMETER.format(name=name) + _json(value) + closing


def _call(function: _Json) -> str:
    opening, closing = _CALLS.function
    parameters = "\n".join(_parameter(*each) for each in function["arguments"].items())
    return "\n".join([opening.format(name=function["name"]), parameters, closing])


def _reply(message: _Json, *, with_reasoning: bool) -> str:
    reasoning = _THINKING.start + message.get("reasoning_content", "") if with_reasoning else ""
    calls = [_call(call["function"]) for call in message.get("tool_calls", ())]
    block = _CALLS.lead + "\n".join([_CALLS.start, *calls, _CALLS.end]) if calls else ""
    return f"{_ASSISTANT}{reasoning}{_THINKING.end}{message['content']}{block}{_END}"


def _user_turn(messages: Sequence[_Json]) -> Iterator[str]:
    for message in messages:
        if message["role"] == "tool":
            yield f"<tool_result>{message['content']}</tool_result>"
        elif message["role"] == "user":
            yield message["content"]
        else:
            raise ValueError(f"there is no role {message['role']!r}")


def _render(
    *, messages: Sequence[_Json], tools: Sequence[_Json], thinking: bool | None, effort: str | None
) -> str:
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    if tools:
        schemas = "\n".join(_json(tool["function"]) for tool in tools)
        system += "\n\n" * bool(system) + _BEFORE_TOOLS + schemas + _AFTER_TOOLS
    pieces = [_BEGIN, _MOST_EFFORT if effort == "max" else "", system]

    uses_tools = bool(tools) or any(message["role"] == "tool" for message in messages)
    others = (message for message in messages if message["role"] != "system")
    turns = [list(turn) for _, turn in groupby(others, lambda each: each["role"] == "assistant")]
    for turn in turns:
        if turn[0]["role"] == "assistant":
            kept = bool(thinking) and (uses_tools or turn is turns[-1])
            pieces += [_reply(message, with_reasoning=kept) for message in turn]
        else:
            pieces += [_USER, "\n\n".join(_user_turn(turn))]
    return "".join([*pieces, _ASSISTANT, _THINKING.start if thinking else _THINKING.end])


CHAT = ir.ChatFormat(
    control_tokens=(_USER, _ASSISTANT),
    thinking=_THINKING,
    efforts=("low", "high", "max"),
    calls=(_CALLS,),
    renderer=_render,
)
