"""The APIs without a chat's reply: completions of raw text, embeddings, and counts of tokens."""

import base64
import dataclasses
import itertools
import secrets
import time
from typing import Any

from moe_sdk.integrations._completion import Json, Usage
from moe_sdk.integrations.server import _parsing
from moe_sdk.integrations.server._parsing import Fields
from moe_sdk.integrations.server._protocol import ApiError, ApiRequest, Delta, invalid

_MOST_INPUTS = 2048
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


def _texts(body: Fields, name: str, most: int) -> list[str | list[int]]:
    """A text is a string or an array of token ids, and there may be one or an array of them."""

    def is_text(value: object) -> bool:
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        return bool(value) and (is_ids or isinstance(value, str))

    if (given := body.raw(name)) is None:
        raise body.missing(name)
    texts = [given] if is_text(given) or not isinstance(given, list) else given
    if not (texts and all(map(is_text, texts))):
        raise invalid(name, "must be a string, token ids, or an array of either, and not empty")
    _parsing.check_length(name, len(texts), most)
    return texts


class _Whole:
    """What a translator does if it has no stream."""

    stream = False
    end_of_stream = b""
    _usage = Usage()

    def start(self) -> list[Json]:
        return []

    def add(self, delta: Delta) -> list[Json]:
        return []

    def finish(self, usage: Usage) -> list[Json]:
        self._usage = usage
        return []

    def fail(self, error: ApiError) -> list[Json]:
        return [{"error": error.details()}]


class CountTranslator(_Whole):
    def __init__(self, body: Fields, request: ApiRequest, **fields: Any) -> None:
        body.allow("stream", "store")
        self.request = dataclasses.replace(request, task="count")
        self._fields = fields

    def whole(self) -> Json:
        return self._fields | {"input_tokens": self._usage.prompt_tokens}


class EmbeddingsTranslator(_Whole):
    def __init__(self, body: Fields, model_name: str) -> None:
        body.allow("model")
        self.request = ApiRequest(
            task="embed",
            messages_param="input",
            texts=_texts(body, "input", _MOST_INPUTS),
            dimensions=body.integer("dimensions", 1),
            user=body.get("user", str),
        )
        self._is_base64 = body.choice("encoding_format", ["float", "base64"]) == "base64"
        self._model_name = model_name
        self._data: list[Json] = []

    def add(self, delta: Delta) -> list[Json]:
        if (row := delta.embedding) is not None:
            value = base64.b64encode(row.tobytes()).decode() if self._is_base64 else row.tolist()
            self._data.append({"object": "embedding", "index": len(self._data), "embedding": value})
        return []

    def whole(self) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._usage.prompt_tokens)
        return {"object": "list", "data": self._data, "model": self._model_name, "usage": usage}


class CompletionsTranslator(_Whole):
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: Fields, model_name: str) -> None:
        body.refuse("echo", "the prompt is not sent back")
        body.refuse("suffix", "write the model's own markup for infilling as token ids")
        count = body.integer("n", 1, _parsing.MOST_CHOICES) or 1
        if body.integer("best_of", 1) not in (None, count):
            raise invalid("best_of", "must equal n", "unsupported_value")
        texts = _texts(body, "prompt", _parsing.MOST_CHOICES // count)
        has_limit = body.raw("max_tokens") is not None
        self.request = ApiRequest(
            messages_param="prompt",
            texts=texts,
            choices=count * len(texts),
            max_tokens=body.limit("max_tokens", 1) if has_limit else _DEFAULT_MAX_TOKENS,
            logprobs=body.integer("logprobs", 0, _parsing.MOST_TOP_LOGPROBS),
            **_parsing.shared(body),
        )
        self.stream = bool(body.get("stream", bool))
        self._include_usage = bool(body.child("stream_options").get("include_usage", bool))
        self._head = {
            "id": f"cmpl-{secrets.token_hex(16)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._deltas: list[list[Delta]] = [[] for _ in range(self.request.choices)]
        self._lengths = [0] * self.request.choices

    def _choice(self, deltas: list[Delta], offset: int) -> Json:
        entries = [entry for delta in deltas for entry in delta.logprobs]
        tokens = [entry["token"] for entry in entries]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
                for entry in entries
            ],
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
        }
        return {
            "index": deltas[-1].choice,
            "text": "".join(delta.text for delta in deltas),
            "logprobs": None if self.request.logprobs is None else logprobs,
            "finish_reason": deltas[-1].finish,
        }

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def add(self, delta: Delta) -> list[Json]:
        choice = self._choice([delta], self._lengths[delta.choice])
        self._deltas[delta.choice].append(delta)
        self._lengths[delta.choice] += len(delta.text)
        return [self._head | {"choices": [choice]}]

    def finish(self, usage: Usage) -> list[Json]:
        self._usage = usage
        return [self._head | {"choices": [], "usage": self._counts()}] * self._include_usage

    def whole(self) -> Json:
        choices = [self._choice(deltas, 0) for deltas in self._deltas]
        return self._head | {"choices": choices, "usage": self._counts()}
