"""Progress reports, and their delivery to the application's callback."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

_Event = TypeVar("_Event")


@dataclass(frozen=True, kw_only=True, slots=True)
class Progress:
    """How far a slow call has come. Prefill counts tokens, and the other stages bytes."""

    stage: Literal["download", "sidecar", "weights", "prefill"]
    done: int
    total: int
    file: str | None = None
    """The file that is being downloaded."""


ProgressCallback: TypeAlias = Callable[[Progress], object]


async def report(callback: Callable[[_Event], object] | None, event: _Event) -> None:
    """Calls back in the caller's own task, so what the callback raises comes out of the call."""
    if callback is not None and inspect.isawaitable(result := callback(event)):
        await result
