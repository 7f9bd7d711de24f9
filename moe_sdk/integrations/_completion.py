"""A request for one reply to a whole history, which every framework and HTTP API is translated to.

Each reply gets a new session: the model finds the prefix of a resent history by itself.
"""

import dataclasses
import itertools
import json
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import moe_sdk
from moe_sdk._text.messages import is_system, with_one_system_message
from moe_sdk.integrations._host import Host

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatRequest:
    messages: list[Json] = field(default_factory=list)
    continues: bool = False
    """The reply goes on from the last message, which is the assistant's."""
    tools: Sequence[Json] = ()
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Any = None
    reasoning: Any = None
    template_variables: Json | None = None
    drops_oldest: bool = False
    max_reasoning_tokens: int | None = None
    max_tokens: int | None = None
    sampling: moe_sdk.Sampling = field(default_factory=moe_sdk.Sampling)
    stop: list[str] | str | None = None
    output_tools: Collection[str] = ()
    """Those through which a framework takes the final answer."""

    def empty_session(self, model: moe_sdk.Model) -> moe_sdk.Session:
        return model.session(
            tools=self.tools,
            # Appended text would otherwise become reasoning, where a template opens that.
            reasoning=False if self.continues else self.reasoning,
            template_variables=self.template_variables,
            overflow="drop_oldest" if self.drops_oldest else "error",
        )

    def fill(self, session: moe_sdk.Session) -> None:
        session.set_messages(self.messages[:-1] if self.continues else self.messages)
        if self.continues:
            session.append(self.messages[-1]["content"] or "")

    def session(self, model: moe_sdk.Model) -> moe_sdk.Session:
        self.fill(session := self.empty_session(model))
        return session

    def stream(self, session: moe_sdk.Session, **more: Any) -> moe_sdk.Stream:
        """The session must already have this request's tools, reasoning and messages."""
        return session.stream(
            max_tokens=self.max_tokens,
            resumable=False,
            sampling=self.sampling,
            stop=self.stop,
            response_format=self.response_format,
            tool_choice=self.tool_choice,
            max_reasoning_tokens=self.max_reasoning_tokens,
            **more,
        )

    def limit_calls(self, token: moe_sdk.Token) -> moe_sdk.Token:
        """Without parallel calls, the first call ends the reply."""
        if self.parallel_tool_calls or not token.tool_calls:
            return token
        calls, deltas = token.tool_calls[:1], token.tool_call_deltas[:1]
        return dataclasses.replace(
            token, tool_calls=calls, tool_call_deltas=deltas, finish_reason="tool_calls"
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_seconds: float = 0
    tokens_per_second: float = 0

    @classmethod
    def of(cls, sessions: Sequence[moe_sdk.Session], prompt_tokens: int) -> Self:
        """Adds up the sessions that answer one prompt."""
        stats = [session.stats() for session in sessions]
        return cls(
            prompt_tokens=prompt_tokens,
            # What the sessions took from each other was not cached before this request.
            cached_tokens=min(prompt_tokens, *(each.reused_tokens for each in stats)),
            generated_tokens=sum(each.generated_tokens for each in stats),
            drafted_tokens=sum(each.drafted_tokens for each in stats),
            accepted_tokens=sum(each.accepted_tokens for each in stats),
        )


def with_instructions(messages: Sequence[Json], instructions: Sequence[str]) -> list[Json]:
    """Joins the leading system messages and the instructions, since many templates take one."""
    leading = list(itertools.takewhile(is_system, messages))
    system = [*leading, *({"role": "system", "content": text} for text in instructions)]
    joined = with_one_system_message([message for message in system if message["content"]])
    return [*joined, *messages[len(leading) :]]


def tool_call(call_id: str | None, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(text: str | None, reasoning: str | None, calls: list[Json]) -> Json:
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}


def arguments_text(call: moe_sdk.ToolCall) -> str:
    """An invalid call keeps its text, so that the client can tell the model what was wrong."""
    return call._written


def _quoted_if_invalid(call: moe_sdk.ToolCall) -> str:
    """Quotes an invalid call that could pass for a valid one.

    Frameworks mend JSON that was cut short and read nothing as `{}`, and would then run the tool
    with arguments that the model never gave.
    """
    if call.arguments is None and call.raw.lstrip()[:1] in ("", "{"):
        return json.dumps(call.raw, ensure_ascii=False)
    return arguments_text(call)


class Completion:
    """A reply for a reader on any thread or loop. Leaving its `with` drops the work.

    Each token is fetched by a call of its own, so a reader that walks away leaves no task behind,
    and the engine pauses as it does for any stream that nobody reads.
    """

    def __init__(self, host: Host, request: ChatRequest) -> None:
        self.usage = Usage()
        self.finish_reason: str | None = None
        self._host = host
        self._loop = host.loop()
        self._request = request
        self._closed = False
        self._awaits_results = False
        self._is_kept: dict[int, bool] = {}
        """For each call that has begun."""
        # Only the model's loop touches the session and the stream.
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
        request, model = self._request, await self._host.model()
        if not self._closed:
            self._session = request.session(model)
            self._stream = request.stream(self._session)
            await self._stream.__aenter__()  # `_release` stands in for the exit

    async def _next(self) -> moe_sdk.Token | None:
        try:
            if self._session is None:
                await self._open()
            session, stream = self._session, self._stream
            if session is None or stream is None or (token := await anext(stream, None)) is None:
                return None
        except moe_sdk.ClosedError:
            if self._closed:
                return None
            raise
        token = self._with_kept_deltas(self._request.limit_calls(token))
        self.usage = Usage.of([session], self.usage.prompt_tokens or token.position)
        self.finish_reason = token.finish_reason
        return token

    def _with_kept_deltas(self, token: moe_sdk.Token) -> moe_sdk.Token:
        """Small models call a tool and then, in the same reply, give output with a made-up result
        of it. That would end the run, so it is left for the next turn."""
        if not token.tool_call_deltas:
            return token
        deltas, whole = [], {call.id: call for call in token.tool_calls}
        for given in token.tool_call_deltas:
            delta = given
            if delta.index not in self._is_kept:
                is_output = delta.name in self._request.output_tools
                self._is_kept[delta.index] = not (is_output and self._awaits_results)
                self._awaits_results |= not is_output
                if delta.id in whole:
                    delta = dataclasses.replace(
                        delta, arguments=_quoted_if_invalid(whole[delta.id])
                    )
            deltas += [delta] * self._is_kept[delta.index]
        return dataclasses.replace(token, tool_call_deltas=tuple(deltas))

    def _release(self) -> None:
        if self._session is not None:
            self._session.stop()
            self._session.close()
        self._session = self._stream = None
