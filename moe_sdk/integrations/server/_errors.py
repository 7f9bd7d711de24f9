"""Errors in the shape that OpenAI's clients read."""

from dataclasses import dataclass
from typing import Any

from moe_sdk import ClosedError, MemoryBudgetError, MoeError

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
