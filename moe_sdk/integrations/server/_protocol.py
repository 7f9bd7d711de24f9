"""What passes between the HTTP APIs and a backend: a request, the events of its replies, errors.

An API is a `Translator` and a route. Requests, events and errors can be pickled, so that the model
may be in another process than the app.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moe_sdk.integrations._completion import ChatRequest, Json, Usage

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]

_RETRY_AFTER_SECONDS = 1


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.code, self.param)

    def __str__(self) -> str:
        return self.message

    def details(self) -> Json:
        """The error in the shape that OpenAI's clients read."""
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"retry-after": str(_RETRY_AFTER_SECONDS)}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{param} {problem}", code, param)


def unsupported(param: str, reason: str) -> ApiError:
    return invalid(param, f"is not supported: {reason}", "unsupported_parameter")


@dataclass(frozen=True, kw_only=True, slots=True)
class ApiRequest(ChatRequest):
    messages_param: str
    """The parameter that held the messages, which errors name."""
    task: Literal["reply", "count", "embed"] = "reply"
    texts: Sequence[str | list[int]] = ()
    """In place of messages: texts to embed, or raw prompts, which share the choices evenly."""
    dimensions: int | None = None
    logprobs: int | None = None
    choices: int = 1
    prediction: str | None = None
    cache_key: str | None = None
    user: str | None = None
    body_bytes: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Accepted:
    """The prompt and the schemas are sound, so a stream can begin."""

    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Call:
    """The next piece of a call. A reply has one call open at a time."""

    id: str = field(compare=False)
    name: str
    piece: str
    is_first: bool
    arguments: str | None
    """Set on the last piece. An invalid call has the model's text."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Delta:
    """The next part of one choice's reply. The last has `finish`."""

    choice: int = 0
    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()
    logprobs: list[Json] = field(default_factory=list, compare=False)
    finish: Finish | None = None
    stop_string: str | None = None
    embedding: NDArray[np.float32] | None = field(default=None, compare=False)


Emit: TypeAlias = Callable[[Accepted | Delta], Awaitable[None]]


class Backend(Protocol):
    async def generate(self, request: ApiRequest, emit: Emit) -> Usage:
        """Emits one `Accepted`, then deltas, or raises ApiError. Cancelled, it drops the work."""

    async def context_length(self) -> int:
        """Raises ApiError while there is no model to serve."""


class Translator(Protocol):
    """One request in one API's terms. It is made from the body, and raises ApiError for a bad one.

    The first four methods return the events to stream, and `whole` the body of a plain response.
    """

    request: ApiRequest
    stream: bool
    end_of_stream: bytes

    def start(self) -> list[Json]: ...

    def add(self, delta: Delta) -> list[Json]: ...

    def finish(self, usage: Usage) -> list[Json]: ...

    def fail(self, error: ApiError) -> list[Json]: ...

    def whole(self) -> Json: ...
