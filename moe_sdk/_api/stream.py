"""The tokens of a reply, as they arrive."""

from types import TracebackType
from typing import Self

from moe_sdk._base.validate import Sealed
from moe_sdk._generation.generator import Generator
from moe_sdk._generation.leases import Lease
from moe_sdk._types.reply import Token


class Stream(Sealed):
    """An async iterator of `Token`, and an async context manager. `Session.stream` makes one.

    It holds no cancel scope, lock or task between items, so a bare `async for` is safe under
    `break`, timeouts and `Task.cancel()`, and any task may drive it. A cancelled read loses
    nothing: read again, or call `session.stream()`, to go on.

    Entering it raises what is wrong with the prompt before any token is asked for.
    """

    def __init__(self, generator: Generator, lease: Lease) -> None:
        self._generator = generator
        self._lease = lease

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        try:
            token = await self._generator.next_token(self._lease)
        except StopAsyncIteration as error:  # or it would pass for the reply's end
            raise RuntimeError("a drafter or a callback raised StopAsyncIteration") from error
        if token is None:
            raise StopAsyncIteration
        return token

    async def __aenter__(self) -> Self:
        await self._generator.prepare(self._lease)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Ends the stream and pauses the engine's work on it. The reply can be resumed."""
        self._generator.stop(self._lease)
        self._lease.ended = True
