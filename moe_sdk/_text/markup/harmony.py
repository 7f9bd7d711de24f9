"""The markup of Harmony, in which reasoning, calls and the answer are messages of their own."""

from collections.abc import Iterator, Mapping, Sequence

from moe_sdk._base.json_values import Json, to_json
from moe_sdk._text.markup.harmony_parser import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RETURN,
    START,
    HarmonyParser,
)
from moe_sdk._text.markup.lark import Lark, arguments, either
from moe_sdk._text.markup.protocol import Opening, Wanted
from moe_sdk._text.messages import Message, with_one_system_message
from moe_sdk._text.schemas import mapped
from moe_sdk._text.tokenizer import Tokenizer

NEEDED_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
_BEFORE_REASONING = f"{CHANNEL}analysis{MESSAGE}"
_BEFORE_ANSWER = f"{CHANNEL}final{MESSAGE}"
_AFTER_REASONING = f"{END}{START}assistant"


def _one_call_a_message(messages: list[Message]) -> Iterator[Message]:
    """The template writes a message's first call, and takes the next result to be its."""
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        if "tool_calls" not in message:
            yield message
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        # It also refuses both reasoning and content before a call, and writes either as reasoning.
        words = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
        for call in message["tool_calls"]:
            yield {"role": "assistant", "content": words, "tool_calls": [call]}
            words, wanted = "", (call.get("id"), None)
            if found := next(
                (each for each in results if each.get("tool_call_id") in wanted), None
            ):
                results.remove(found)
                yield found
        yield from results


def _with_text_default(schema: Json) -> Json:
    is_choice = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": to_json(schema["default"])}
    return schema


def _printable(function: Json) -> Json:
    """The template fails where a description, or the default of a choice, is not a string."""
    printable: Json = mapped(function, _with_text_default)
    return printable | {"description": function.get("description") or ""}


class HarmonyMarkup:
    takes_tools = True
    forbids_by_grammar = True
    call_token: int | None = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks: Mapping[int, str] = {
            tokenizer._markup_ids[each]: each for each in NEEDED_TOKENS
        }
        self.answer_start = tuple(tokenizer._encode_markup(_BEFORE_ANSWER))
        self.closing = tuple(tokenizer._encode_markup(_AFTER_REASONING + CHANNEL))
        self._no_reasoning = tokenizer._encode_markup(_BEFORE_REASONING + _AFTER_REASONING).tolist()
        self.reopening: int | None = self._no_reasoning[1]

    def adapt(self, messages: list[Message], tools: list[Json]) -> tuple[list[Message], list[Json]]:
        messages = list(_one_call_a_message(with_one_system_message(messages)))
        return messages, [tool | {"function": _printable(tool["function"])} for tool in tools]

    def without_reasoning(self, prompt: str) -> str:
        return prompt + _BEFORE_REASONING + _AFTER_REASONING

    def opening(self, prompt_end: Sequence[int]) -> Opening:
        is_closed = list(prompt_end[-len(self._no_reasoning) :]) == self._no_reasoning
        return Opening.CLOSED if is_closed else Opening.FREE

    def priming(self, opening: Opening) -> list[int]:
        return self._no_reasoning if opening is Opening.CLOSED else []

    def parser(self, opening: Opening) -> HarmonyParser:
        return HarmonyParser()

    def grammar(self, lark: Lark, wanted: Wanted) -> str:
        free = lark.tokens_but(self.marks)
        ends = [
            lark.literal(f"{CHANNEL}commentary to=functions.{tool.name} {CONSTRAIN}json{MESSAGE}")
            + f" {lark.rule(arguments(tool.parameters))}"
            for tool in wanted.tools.values()
        ]
        if not wanted.must_call:
            answer = free if wanted.answer is None else lark.rule(wanted.answer)
            ends.append(f"{lark.literal(_BEFORE_ANSWER)} {answer}")
        before, after = lark.literal(_BEFORE_REASONING), lark.literal(_AFTER_REASONING)
        return f"({before} {free} {after})? {either(ends)}"
