"""Puts a chat's messages in the shape that a family's template needs."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from moe_sdk import ir

Objects: TypeAlias = Sequence[Mapping[str, Any]]


def _with_ids(messages: Objects, form: str) -> Objects:
    """Numbers the calls through the whole chat. Results come in the order of their calls."""
    numbered, count = [], 0
    waiting: list[str] = []
    for position, message in enumerate(messages):
        changes: dict[str, Any] = {}
        if message["role"] == "assistant":
            if position and messages[position - 1]["role"] != "assistant":
                waiting = []
            for call in message.get("tool_calls", ()):
                waiting.append(form.format(name=call["function"]["name"], index=count))
                changes.setdefault("tool_calls", []).append({**call, "id": waiting[-1]})
                count += 1
        elif message["role"] == "tool" and waiting:
            changes["tool_call_id"] = waiting.pop(0)
        numbered.append({**message, **changes})
    return numbered


def for_kimi(messages: Objects, tools: Objects, template: str) -> Objects:
    """The model copies the form of earlier ids, and a new call's name is read from its id."""
    return _with_ids(messages, "functions.{name}:{index}")


def for_mistral(messages: Objects, tools: Objects, template: str) -> Objects:
    """Ids must be nine letters or digits. The first templates have no place for a system prompt."""
    if "system" not in template and [each["role"] for each in messages[:2]] == ["system", "user"]:
        system, user, *rest = messages
        messages = [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
    return _with_ids(messages, "call{index:05}")


def for_gemma(messages: Objects, tools: Objects, template: str) -> Objects:
    """Results go into the message that called, which is the only way in the first templates.

    The words before a call would come after its result and end the turn, so they become reasoning.
    """
    prepared: list[Mapping[str, Any]] = []
    waiting: list[tuple[str, list[Mapping[str, Any]]]] = []
    for position, message in enumerate(messages):
        if message["role"] == "tool" and waiting and "tool_responses" in template:
            name, results = waiting.pop(0)
            results.append({"name": name, "response": message["content"]})
            continue
        if not position or messages[position - 1]["role"] != "assistant":
            waiting = []
        changes: dict[str, Any] = {}
        if calls := message.get("tool_calls"):
            words = filter(None, (message.get("reasoning_content"), message["content"]))
            changes = {"content": "", "reasoning_content": "\n\n".join(words), "tool_responses": []}
            waiting += ((call["function"]["name"], changes["tool_responses"]) for call in calls)
        prepared.append({**message, **changes})
    return prepared


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tools_prompt(tools: Objects, calls: ir.NamedCalls) -> str:
    sections = ["## Tools\nYou have access to the following tools:"]
    for function in (tool["function"] for tool in tools):
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {_json(function.get('parameters', {}))}")
    call = calls.function[0].format(name="tool_call_name") + "tool_call_arguments"
    sections.append(
        "Call tools in exactly this form, with the arguments as a JSON object:\n"
        f"{calls.start}{call}{calls.function[1]}{calls.end}"
    )
    return "\n\n".join(sections)


def _with_tools_prompt(messages: Objects, prompt: str) -> Objects:
    """R1's template keeps only the last system message, so they become one."""
    texts = [each["content"] for each in messages if each["role"] == "system"]
    system = {"role": "system", "content": "\n\n".join([*texts, prompt])}
    return [system, *(each for each in messages if each["role"] != "system")]


def for_deepseek(calls: ir.NamedCalls, messages: Objects, tools: Objects, template: str) -> Objects:
    """DeepSeek's own templates print no tools, and take a call's arguments as text.

    The first ones take a message for calls or for words, by whether its content is None.
    """
    if tools and not re.search(r"\b(?:if|in|and) tools\b", template):
        messages = _with_tools_prompt(messages, _tools_prompt(tools, calls))
    takes_text = "tojson" not in template
    words_apart = "'assistant' and message['content'] is not none" in template
    prepared: list[Mapping[str, Any]] = []
    for message in messages:
        if "tool_calls" not in message:
            prepared.append(message)
            continue
        content, written = message["content"] or None, []
        if content and words_apart:
            prepared.append({"role": "assistant", "content": content})
            content = None
        for call in message["tool_calls"]:
            function = call["function"]
            arguments = _json(function["arguments"]) if takes_text else function["arguments"]
            written.append({"type": "function", "function": {**function, "arguments": arguments}})
        prepared.append({**message, "content": content, "tool_calls": written})
    return prepared
