"""The Chat Completions API: reads its request, and writes the replies as chunks or whole."""

import secrets
import time
from dataclasses import dataclass, field

from moe_sdk.integrations._completion import Json, Usage, assistant_message
from moe_sdk.integrations.server import _parsing, _tools
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Call, Delta, Finish, invalid

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _nested(fields: Fields, kind: str) -> Fields:
    return fields.child(kind, required=True)


def _assistant(given: Fields, content: str | None) -> Json:
    given.refuse("audio", "the model takes only text")
    given.refuse("function_call", "use tool_calls")
    reasoning = given.get("reasoning_content", str) or given.get("reasoning", str)
    calls = []
    for call in given.children("tool_calls"):
        kind = call.choice("type", ["function", "custom"]) or "function"
        inner = _nested(call, kind)
        calls.append(_tools.read_call(call.need("id", str), inner, is_custom=kind == "custom"))
    return assistant_message(content, reasoning, calls)


def _message(given: Fields) -> Json:
    """Other keys are let through, since clients send back what they added to a reply."""
    role = given.choice("role", _ROLES, required=True)
    content = given.text("content", ["text", "refusal"])
    if role == "assistant":
        message = _assistant(given, content or given.get("refusal", str))
    elif content is None:
        raise given.missing("content")
    else:
        message = {"role": role, "content": content}
    if role == "tool":
        message["tool_call_id"] = given.need("tool_call_id", str)
    if name := given.get("name", str):
        message["name"] = name
    return message


def _request(body: Fields, tools: _tools.Tools) -> ApiRequest:
    body.refuse("functions", "use tools")
    body.refuse("function_call", "use tool_choice")
    body.refuse("audio", "the model writes only text")
    body.allow("verbosity", "add_generation_prompt")
    if body.get("modalities", list) not in (None, ["text"]):
        raise invalid("modalities", 'must be ["text"]', "unsupported_value")

    top_logprobs = body.integer("top_logprobs", 0, _parsing.MOST_TOP_LOGPROBS)
    logprobs = body.get("logprobs", bool)
    if top_logprobs and not logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    limits = [body.limit(name, 1) for name in ("max_completion_tokens", "max_tokens")]
    messages = [_message(message) for message in body.children("messages")]
    messages = _parsing.checked_messages("messages", messages)
    is_prefix = body.values["messages"][-1].get("prefix") is True
    continues = body.get("continue_final_message", bool) or is_prefix
    if continues and not _parsing.can_continue(messages):
        raise invalid("messages", "must end with the assistant's text for that to be continued")
    return ApiRequest(
        messages=messages,
        continues=continues,
        messages_param="messages",
        response_format=_parsing.response_format(body.child("response_format"), _nested),
        reasoning=body.choice("reasoning_effort", _parsing.EFFORTS),
        max_tokens=min(filter(None, limits), default=None),
        logprobs=(top_logprobs or 0) if logprobs else None,
        choices=body.integer("n", 1, _parsing.MOST_CHOICES) or 1,
        prediction=body.child("prediction").text("content", ["text"], between=""),
        **_parsing.shared(body),
        **tools.read(body, _nested),
    )


@dataclass(slots=True)
class _Reply:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish: Finish | None = None
    open_call: _tools.CallText | None = None

    def message(self) -> Json:
        content = "".join(self.text) or (None if self.calls else "")
        return assistant_message(content, "".join(self.reasoning), self.calls) | {"refusal": None}


class ChatTranslator:
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: Fields, model_name: str) -> None:
        self._tools = _tools.Tools()
        self.request = _request(body, self._tools)
        self.stream = bool(body.get("stream", bool))
        self._include_usage = bool(body.child("stream_options").get("include_usage", bool))
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._replies = [_Reply() for _ in range(self.request.choices)]
        self._usage: Json = {}

    def _logprobs(self, entries: list[Json]) -> Json | None:
        wanted = self.request.logprobs is not None
        return {"content": entries, "refusal": None} if wanted else None

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        chunk = self._head | {"object": "chat.completion.chunk", "choices": choices}
        return chunk | {"usage": usage} if self._include_usage else chunk

    def _update(
        self, index: int, delta: Json, logprobs: Json | None = None, finish: Finish | None = None
    ) -> Json:
        return self._chunk(
            [{"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}]
        )

    def _call(self, reply: _Reply, call: Call) -> Json:
        """Clients join every string of a call's chunks, so only the first has its id and name."""
        if call.is_first or reply.open_call is None:
            reply.open_call = _tools.CallText(self._tools.origin(call))
        text, piece = reply.open_call, reply.open_call.add(call)
        kind, key = ("custom", "input") if text.origin.is_custom else ("function", "arguments")
        head, index = {"id": call.id, "type": kind}, {"index": len(reply.calls)}
        if call.arguments is not None:
            reply.calls.append(head | {kind: {"name": call.name, key: text.whole}})
        if call.is_first:
            return index | head | {kind: {"name": call.name, key: piece}}
        return index | {kind: {key: piece}}

    def start(self) -> list[Json]:
        opening = {"role": "assistant", "content": ""}
        return [self._update(index, opening) for index in range(len(self._replies))]

    def add(self, delta: Delta) -> list[Json]:
        reply, chunks = self._replies[delta.choice], []
        if delta.reasoning:
            reply.reasoning.append(delta.reasoning)
            chunks.append(self._update(delta.choice, {"reasoning_content": delta.reasoning}))
        if delta.text:
            reply.text.append(delta.text)
            reply.logprobs += delta.logprobs
            logprobs = self._logprobs(delta.logprobs)
            chunks.append(self._update(delta.choice, {"content": delta.text}, logprobs))
        for call in delta.calls:
            chunks.append(self._update(delta.choice, {"tool_calls": [self._call(reply, call)]}))
        if delta.finish:
            reply.finish = delta.finish
            chunks.append(self._update(delta.choice, {}, finish=delta.finish))
        return chunks

    def finish(self, usage: Usage) -> list[Json]:
        self._usage = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_tokens,
                "rejected_prediction_tokens": usage.drafted_tokens - usage.accepted_tokens,
            },
        }
        return [self._chunk([], self._usage)] if self._include_usage else []

    def fail(self, error: ApiError) -> list[Json]:
        return [{"error": error.details()}]

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": reply.message(),
                "logprobs": self._logprobs(reply.logprobs),
                "finish_reason": reply.finish,
            }
            for index, reply in enumerate(self._replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage}
