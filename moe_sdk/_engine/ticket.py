"""Follows one piece of the core's work, other than a step, to its end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moe_sdk._engine.native import error_from, lib
from moe_sdk._engine.signal import Signal
from moe_sdk._errors import ClosedError


@dataclass(eq=False, slots=True)
class Ticket:
    on_report: Callable[[Any], object]
    """Gets each event but a failure and the end."""
    why_closed: str = "the Runtime was closed"
    done: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    def on_event(self, event: Any) -> None:
        if event is None:
            self.error, self.done = ClosedError(self.why_closed), True
        elif event.kind == lib.MOE_EVENT_FAILED:
            self.error = error_from(event.status, event.message)
        elif event.kind == lib.MOE_EVENT_DONE:
            self.done = True
        else:
            self.on_report(event)
        self.changed.notify()

    async def wait(self) -> None:
        """Raises what the work failed with."""
        while not self.done:
            await self.changed.wait()
        if self.error is not None:
            raise self.error
