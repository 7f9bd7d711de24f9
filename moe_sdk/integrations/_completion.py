"""One reply to a whole history, in a session of its own, for a reader on any thread or loop."""

import dataclasses
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import moe_sdk
from moe_sdk._text.messages import Message
from moe_sdk.integrations._host import Host


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]]
    reasoning: Any
    parallel_tool_calls: bool
    options: dict[str, Any]
    """Keywords of `Session.stream`. Those that are None are left out."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Completion:
    """Its tokens can be iterated with or without `async`, and leaving its `with` drops the work.

    Each token is fetched by a call of its own, so a reader that walks away leaves no task behind,
    and the engine pauses as it does for any stream that nobody reads.
    """

    def __init__(self, host: Host, request: Request) -> None:
        self.usage = Usage()
        self.finish_reason: str | None = None
        self._host = host
        self._loop = host.loop()
        self._request = request
        self._closed = False
        # Only the model's loop touches these two.
        self._session: moe_sdk.Session | None = None
        self._stream: moe_sdk.Stream | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[moe_sdk.Token]:
        while self._is_running() and (token := self._host.loop().call(self._next)):
            yield token

    def __aiter__(self) -> AsyncIterator[moe_sdk.Token]:
        return self

    async def __anext__(self) -> moe_sdk.Token:
        if self._is_running() and (token := await self._host.loop().acall(self._next)):
            return token
        raise StopAsyncIteration

    async def start(self) -> None:
        """Loads the model if need be, and raises what is wrong with the request."""
        await self._loop.acall(self._open)

    def close(self) -> None:
        """Ends the reply, also for a reader that is waiting. It never blocks."""
        self._closed = True
        self._loop.post(self._release)

    def _is_running(self) -> bool:
        return not self._closed and self.finish_reason is None

    async def _open(self) -> None:
        request = self._request
        model = await self._host.model()
        if self._closed:
            return
        self._session = model.session(tools=request.tools, reasoning=request.reasoning)
        self._session.set_messages(request.messages)
        options = {name: value for name, value in request.options.items() if value is not None}
        self._stream = self._session.stream(**options)
        await self._stream.__aenter__()  # `_release` stands in for the exit

    async def _next(self) -> moe_sdk.Token | None:
        try:
            if self._session is None:
                await self._open()
            session, stream = self._session, self._stream
            if session is None or stream is None:
                return None
            token = await anext(stream, None)
        except moe_sdk.ClosedError:
            if self._closed:
                return None
            raise
        if token is not None:
            stats = session.stats()
            prompt_tokens = self.usage.input_tokens or token.position
            self.usage = Usage(
                input_tokens=prompt_tokens,
                cached_tokens=min(stats.reused_tokens, prompt_tokens),
                output_tokens=stats.generated_tokens,
            )
            self.finish_reason = token.finish_reason
            if token.tool_calls and not self._request.parallel_tool_calls:
                self.finish_reason = "tool_calls"
                return dataclasses.replace(token, tool_calls=token.tool_calls[:1])
        return token

    def _release(self) -> None:
        if self._session is not None:
            self._session.stop()
            self._session.close()
        self._session = self._stream = None
