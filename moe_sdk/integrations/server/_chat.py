"""The Chat Completions API: reads its request, and writes the replies as chunks or whole."""

import secrets
import time
from dataclasses import dataclass, field

from moe_sdk.integrations._completion import Json, Usage, assistant_message, tool_call
from moe_sdk.integrations.server import _parsing
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Delta, Finish, invalid

_MOST_CHOICES = 16
_ROLES = ("system", "developer", "user", "assistant", "tool")


def _nested(fields: Fields, kind: str) -> Fields:
    return fields.child(kind, required=True)


def _assistant(given: Fields, content: str | None) -> Json:
    given.refuse("audio", "the model takes only text")
    given.refuse("function_call", "use tool_calls")
    reasoning = given.get("reasoning_content", str) or given.get("reasoning", str)
    calls = []
    for call in given.children("tool_calls"):
        call.choice("type", ["function"])
        calls.append(_parsing.read_call(call.need("id", str), _nested(call, "function")))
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


def _request(body: Fields) -> ApiRequest:
    body.refuse("functions", "use tools")
    body.refuse("function_call", "use tool_choice")
    body.refuse("audio", "the model writes only text")
    body.refuse("web_search_options", "there are no hosted tools")
    body.refuse("store", "only the Responses API keeps replies")
    body.allow("verbosity")
    if body.get("modalities", list) not in (None, ["text"]):
        raise invalid("modalities", 'must be ["text"]', "unsupported_value")

    top_logprobs = body.integer("top_logprobs", 0, _parsing.MOST_TOP_LOGPROBS)
    logprobs = body.get("logprobs", bool)
    if top_logprobs and not logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    limits = [body.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
    messages = [_message(message) for message in body.children("messages")]
    return ApiRequest(
        messages=_parsing.checked_messages("messages", messages),
        messages_param="messages",
        response_format=_parsing.response_format(body.child("response_format"), _nested),
        reasoning=body.choice("reasoning_effort", _parsing.EFFORTS),
        max_tokens=min(filter(None, limits), default=None),
        logprobs=(top_logprobs or 0) if logprobs else None,
        choices=body.integer("n", 1, _MOST_CHOICES) or 1,
        prediction=body.child("prediction").text("content", ["text"], between=""),
        **_parsing.shared(body, _nested),
    )


@dataclass(slots=True)
class _Reply:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish: Finish | None = None

    def message(self) -> Json:
        content = "".join(self.text) or (None if self.calls else "")
        return assistant_message(content, "".join(self.reasoning), self.calls) | {"refusal": None}


class ChatTranslator:
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: Fields, model_name: str) -> None:
        self.request = _request(body)
        self.stream = bool(body.get("stream", bool))
        self._include_usage = bool(body.child("stream_options").get("include_usage", bool))
        body.finish()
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
            reply.calls.append(tool_call(call.id, call.name, call.arguments))
            numbered = reply.calls[-1] | {"index": len(reply.calls) - 1}
            chunks.append(self._update(delta.choice, {"tool_calls": [numbered]}))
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
