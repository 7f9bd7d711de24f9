"""LangChain's messages as chat messages, and tokens as its chunks."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk

import moe_sdk
from moe_sdk._text.messages import Message
from moe_sdk.integrations._completion import Completion
from moe_sdk.integrations._messages import arguments_text, assistant_message

PROVIDER = "moe-sdk"
# With content in blocks, LangChain numbers text and reasoning from 0, and would merge a call into
# the block that has its index.
_PAST_ALL_BLOCKS = 2**30


def chat_message(message: BaseMessage) -> Message:
    if isinstance(message, AIMessage):
        return _assistant(message)
    content = "\n".join(map(_text, _blocks(message)))
    if isinstance(message, HumanMessage):
        return {"role": "user", "content": content}
    if isinstance(message, SystemMessage):
        return {"role": "system", "content": content}
    if isinstance(message, ToolMessage):
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
    if isinstance(message, ChatMessage):
        return {"role": message.role, "content": content}
    raise TypeError(f"a {type(message).__name__} cannot be sent to this model")


def _blocks(message: BaseMessage) -> list[Any]:
    return [message.content] if isinstance(message.content, str) else message.content


def _text(block: str | Mapping[str, Any]) -> str:
    if isinstance(block, str):
        return block
    if block.get("type") in ("text", "text-plain") and isinstance(block.get("text"), str):
        return str(block["text"])
    raise ValueError(f"this model reads only text, and was given a {block.get('type')!r} block")


def _assistant(message: AIMessage) -> Message:
    """What only another provider understands, such as the calls of its own tools, is left out."""
    reasoning = "".join(
        block.get("reasoning", "")
        for block in message.content_blocks
        if block["type"] == "reasoning"
    )
    calls = [
        (call["id"], call["name"], json.dumps(call["args"], ensure_ascii=False))
        for call in message.tool_calls
    ]
    calls += [
        (call["id"], call["name"] or "", call["args"] or "") for call in message.invalid_tool_calls
    ]
    return assistant_message(str(message.text), reasoning, calls)


class Chunker:
    """Makes the chunks of one reply."""

    def __init__(self, completion: Completion, model_name: str, *, as_blocks: bool) -> None:
        self._completion = completion
        self._model_name = model_name
        self._indices = itertools.count(_PAST_ALL_BLOCKS if as_blocks else 0)

    def chunk(self, token: moe_sdk.Token) -> ChatGenerationChunk | None:
        if not (token.text or token.reasoning or token.tool_calls):
            return None
        calls = [
            tool_call_chunk(name=call.name, args=arguments_text(call), id=call.id, index=index)
            for call, index in zip(token.tool_calls, self._indices, strict=False)
        ]
        extra = {"reasoning_content": token.reasoning} if token.reasoning else {}
        return ChatGenerationChunk(
            message=AIMessageChunk(
                content=token.text, tool_call_chunks=calls, additional_kwargs=extra
            )
        )

    def last(self) -> ChatGenerationChunk:
        usage, reason = self._completion.usage, self._completion.finish_reason
        message = AIMessageChunk(
            content="",
            chunk_position="last",
            usage_metadata=UsageMetadata(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                total_tokens=usage.input_tokens + usage.output_tokens,
                input_token_details={"cache_read": usage.cached_tokens},
            ),
            response_metadata={
                "finish_reason": "length" if reason == "context" else reason,
                "model_name": self._model_name,
                "model_provider": PROVIDER,
            },
        )
        return ChatGenerationChunk(message=message)
