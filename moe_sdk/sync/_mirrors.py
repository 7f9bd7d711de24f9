"""Blocking mirrors of the async classes. Each method takes its signature and docstring from there.

Only the background loop touches an async object, so the mirrors need no locks.
"""

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from moe_sdk._api import experts, model, runtime, session, stream
from moe_sdk._base import validate
from moe_sdk._base.errors import ClosedError
from moe_sdk._base.loops import Background, Loop
from moe_sdk._planner.plan import Plan
from moe_sdk._text import tokenizer
from moe_sdk._text.messages import Reasoning
from moe_sdk._text.tools import ToolLike
from moe_sdk._types.reply import Reply, Token
from moe_sdk._types.sampling import Sampling

_Async = TypeVar("_Async")
_Made = TypeVar("_Made")
_Result = TypeVar("_Result")
_P = ParamSpec("_P")


class _Mirror(validate.Sealed, Generic[_Async]):
    def __init__(self, mirrored: _Async, owner: "_Mirror[Any]") -> None:
        self._async = mirrored
        self._owner = owner  # a model closes when nothing holds it
        self._loop: Loop = owner._loop

    def _set(self, name: str, value: object) -> None:
        self._loop.run(lambda: setattr(self._async, name, value))


def _plain(
    method: Callable[Concatenate[Any, _P], _Result],
) -> Callable[Concatenate[Any, _P], _Result]:
    @functools.wraps(method)
    def mirrored(self: _Mirror[Any], /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return self._loop.run(lambda: method(self._async, *args, **kwargs))

    return mirrored


def _blocking(
    method: Callable[Concatenate[Any, _P], Awaitable[_Result]],
) -> Callable[Concatenate[Any, _P], _Result]:
    @functools.wraps(method)
    def mirrored(self: _Mirror[Any], /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return self._loop.call(lambda: method(self._async, *args, **kwargs))

    return mirrored


def _making(
    kind: Callable[[_Made, Any], _Result], method: Callable[Concatenate[Any, _P], _Made]
) -> Callable[Concatenate[Any, _P], _Result]:
    """For a method whose result needs a mirror too."""

    @functools.wraps(method)
    def mirrored(self: _Mirror[Any], /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return kind(method(self, *args, **kwargs), self)

    return mirrored


class Stream(_Mirror[stream.Stream]):
    """An iterator of `Token`, and a context manager. Ctrl-C in a read loses no token."""

    _owner: "Session"

    def __iter__(self) -> Self:
        return self

    async def _fetch(self) -> None:
        owner = self._owner
        latest = owner._async._history.reply.parts[-1:]
        if not any(part is owner._in_transit for part in latest):
            owner._in_transit = await anext(self._async, None)

    def __next__(self) -> Token:
        self._loop.call(self._fetch)
        token, self._owner._in_transit = self._owner._in_transit, None
        if token is None:
            raise StopIteration
        return token

    def __enter__(self) -> Self:
        self._loop.call(self._async.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the stream and pauses the engine's work on it. The reply can be resumed."""
        with contextlib.suppress(ClosedError):
            self._loop.call(self._async.aclose)


def _session(mirrored: session.Session, owner: _Mirror[Any]) -> "Session":
    """A fork holds the model, and not the session that it came from."""
    return Session(mirrored, owner._owner if isinstance(owner, Session) else owner)


class Session(_Mirror[session.Session]):
    """`moe_sdk.Session`, with nothing to await."""

    _in_transit: Token | None = None
    """The session has delivered it, and Ctrl-C may yet keep it from its reader."""

    add = _plain(session.Session.add)
    set_messages = _plain(session.Session.set_messages)
    append = _plain(session.Session.append)
    generate = _blocking(session.Session.generate)
    verify = _blocking(session.Session.verify)
    prefill = _blocking(session.Session.prefill)
    count_tokens = _blocking(session.Session.count_tokens)
    score = _blocking(session.Session.score)
    rewind = _plain(session.Session.rewind)
    save = _blocking(session.Session.save)
    stats = _plain(session.Session.stats)
    close = _plain(session.Session.close)
    fork = _making(_session, _plain(session.Session.fork))
    stream = _making(Stream, _plain(session.Session.stream))

    def __repr__(self) -> str:
        return self._loop.run(self._async.__repr__).replace("moe_sdk", "moe_sdk.sync", 1)

    def stop(self) -> None:
        """The stop button. It never blocks, so a signal's handler may press it too."""
        self._async.stop()

    @property
    def tokens(self) -> list[int]:
        return self._loop.run(lambda: self._async.tokens)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._loop.run(lambda: self._async.messages)

    @property
    def reply(self) -> Reply | None:
        return self._loop.run(lambda: self._async.reply)

    @property
    def tools(self) -> list[dict[str, Any]]:
        return self._async.tools

    @tools.setter
    def tools(self, tools: Iterable[ToolLike] | None) -> None:
        self._set("tools", tools)

    @property
    def reasoning(self) -> Reasoning:
        return self._async.reasoning

    @reasoning.setter
    def reasoning(self, reasoning: Reasoning) -> None:
        self._set("reasoning", reasoning)

    @property
    def template_variables(self) -> Mapping[str, Any]:
        return self._async.template_variables

    @template_variables.setter
    def template_variables(self, variables: Mapping[str, Any] | None) -> None:
        self._set("template_variables", variables)

    @property
    def overflow(self) -> session.Overflow:
        return self._async.overflow

    @overflow.setter
    def overflow(self, overflow: session.Overflow) -> None:
        self._set("overflow", overflow)

    @property
    def sampling(self) -> Sampling:
        return self._async.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling | None) -> None:
        self._set("sampling", sampling)

    @property
    def priority(self) -> int:
        return self._async.priority

    @priority.setter
    def priority(self, priority: int) -> None:
        self._set("priority", priority)


class Tokenizer(_Mirror[tokenizer.Tokenizer]):
    def encode(self, text: str) -> list[int]:
        return self._async._encode(validate.text("text", text)).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return self._async.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self._async.token_bytes(token)


class Experts(_Mirror[experts.Experts]):
    prefetch = _blocking(experts.Experts.prefetch)
    warm = _plain(experts.Experts.warm)
    usage = _plain(experts.Experts.usage)
    hot = _plain(experts.Experts.hot)


class Model(_Mirror[model.Model]):
    """`moe_sdk.Model`, with nothing to await. It lives until `close`, or until it is dropped."""

    def __init__(self, mirrored: model.Model) -> None:
        """`mirrored` was loaded on the background loop, which the caller has entered."""
        self._async, self._background = mirrored, Background.enter()
        self._loop = self._background.loop
        self._leave = weakref.finalize(self, self._background.leave)

    logits = _blocking(model.Model.logits)
    embed = _blocking(model.Model.embed)
    stats = _plain(model.Model.stats)
    restore = _making(_session, _blocking(model.Model.restore))
    session = _making(_session, _plain(model.Model.session))

    def __repr__(self) -> str:
        return repr(self._async).replace("moe_sdk", "moe_sdk.sync", 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._async.closed

    @property
    def plan(self) -> Plan:
        return self._async.plan

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None if self._async.tokenizer is None else Tokenizer(self._async.tokenizer, self)

    @property
    def experts(self) -> Experts:
        return Experts(self._async.experts, self)

    def close(self) -> None:
        """Frees the model. Threads that wait on it get ClosedError."""
        with contextlib.suppress(ClosedError):
            self._loop.call(self._async.aclose)
        if self._leave():
            self._background.join()


def loaded(loading: Awaitable[model.Model]) -> Model:
    async def on_loop() -> Model:
        return Model(await loading)

    background = Background.enter()
    try:
        return background.loop.call(on_loop)
    finally:
        background.leave()


def _loading(function: Callable[_P, runtime.Loading]) -> Callable[_P, Model]:
    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def load(*args: _P.args, **kwargs: _P.kwargs) -> Model:
        """Loads a model, with the keywords of `moe_sdk.load`. Ctrl-C gives its memory back."""
        return loaded(function(*args, **kwargs))

    return load


load = _loading(runtime.load)
