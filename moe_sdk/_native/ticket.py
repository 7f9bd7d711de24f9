"""Follows one piece of the core's work, other than a step, to its end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from moe_sdk._base.errors import ClosedError
from moe_sdk._base.signal import Signal
from moe_sdk._native.binding import call, error_from, lib
from moe_sdk._native.engine import Core


@dataclass(eq=False, slots=True)
class Ticket:
    on_report: Callable[[Any], object] | None = None
    """Gets each event but a failure and the end."""
    arguments: tuple[Any, ...] = ()
    """Kept alive, since the core may write to them until the work ends."""
    done: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    @classmethod
    def start(
        cls,
        core: Core,
        function: Callable[..., int],
        *arguments: Any,
        on_report: Callable[[Any], object] | None = None,
    ) -> Self:
        """Calls a function of the core whose last parameters are a ticket and a message."""
        work = cls(on_report, arguments)
        core.start(lambda ticket: call(function, *arguments, ticket), work.on_event)
        return work

    def on_event(self, event: Any) -> None:
        if event is None:
            self.error, self.done = ClosedError("the Runtime was closed"), True
        elif event.kind == lib.MOE_EVENT_FAILED:
            self.error = error_from(event.status, event.message)
        elif event.kind == lib.MOE_EVENT_DONE:
            self.done = True
        elif self.on_report is not None:
            self.on_report(event)
        self.changed.notify()

    async def wait(self) -> None:
        """Raises what the work failed with."""
        while not self.done:
            await self.changed.wait()
        if self.error is not None:
            raise self.error
