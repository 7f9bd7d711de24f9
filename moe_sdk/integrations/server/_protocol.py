"""What both of OpenAI's APIs come down to: an order, the pieces of its replies, and errors.

All of it can be pickled, so that the model may be in another process than the app.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from moe_sdk import ClosedError, MemoryBudgetError, MoeError, Sampling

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

    def details(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "message": self.message,
            "type": "server_error" if self.status >= 500 else kind,
            "param": self.param,
            "code": self.code,
        }

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"retry-after": str(_RETRY_AFTER_SECONDS)}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


def invalid(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{param} {problem}", code, param)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported: {reason}", "unsupported_parameter", param)


def from_engine(error: MoeError) -> ApiError:
    """For a failure that is not the request's fault."""
    if isinstance(error, ClosedError):
        return ApiError(503, "the model was closed", "model_unavailable")
    if isinstance(error, MemoryBudgetError):
        return ApiError(503, str(error), "out_of_memory")
    return ApiError(500, str(error), "server_error")


Json: TypeAlias = dict[str, Any]
Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Order:
    messages: list[Json]
    messages_param: str
    """What the request called them, for errors."""
    tools: list[Json]
    tool_choice: str | Json | None
    parallel_tool_calls: bool
    response_format: Json | None
    reasoning: Any
    max_reasoning_tokens: int | None
    max_tokens: int | None
    sampling: Sampling
    stop: list[str]
    logprobs: int | None
    choices: int = 1
    prediction: str | None = None
    cache_key: str | None
    user: str | None
    body_bytes: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Accepted:
    """The prompt and the schemas are sound, so a stream can begin."""

    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Call:
    id: str = field(compare=False)
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Piece:
    """The next part of one choice's reply. The last has `finish`."""

    choice: int
    reasoning: str
    text: str
    calls: tuple[Call, ...]
    logprobs: list[Json] = field(compare=False)
    finish: Finish | None


@dataclass(kw_only=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


Emit: TypeAlias = Callable[[Accepted | Piece], Awaitable[None]]


class Backend(Protocol):
    async def generate(self, order: Order, emit: Emit) -> Usage:
        """Emits one `Accepted`, then pieces, or raises ApiError. Cancelled, it drops the work."""


class Writer(Protocol):
    """One API's way of telling a generation. It gives events to stream, and keeps the whole."""

    def start(self) -> list[Json]: ...

    def add(self, piece: Piece) -> list[Json]: ...

    def finish(self, usage: Usage) -> list[Json]: ...

    def fail(self, error: Json) -> list[Json]: ...

    def whole(self) -> Json: ...
