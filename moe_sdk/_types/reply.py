"""Tokens and replies as users see them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, cast

from typing_extensions import TypeVar

from moe_sdk._base.errors import InvalidCallError
from moe_sdk._base.json_values import Json, object_from_json, to_json

FinishReason: TypeAlias = Literal["stop", "length", "context", "tool_calls"]
Answer_co = TypeVar("Answer_co", covariant=True, default=Any)


class _Linked:
    """A record's link to the application's code. It is no field, so that the record stays plain
    data to `asdict` and to pickle, and a copy lacks it."""

    __slots__ = ("_link",)

    def _set_link(self, link: Callable[[str], Any] | None) -> None:
        object.__setattr__(self, "_link", link)

    def _get_link(self) -> Callable[[str], Any] | None:
        return getattr(self, "_link", None)


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall(_Linked):
    """A call that the model asks for. Answer it with `add("tool", result, tool_call_id=id)`."""

    id: str
    name: str
    """As the model wrote it: it may name no tool, and is empty if it could not be read."""
    arguments: dict[str, Any] | None = field(hash=False)
    """None if the call is malformed, or a value cannot have the type that the tool's schema names.
    The schema's other keywords are not checked."""
    raw: str
    """The call's text, without the markup around it."""
    _written: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Now, so that an application may use up the dict without changing the history.
        written = self.raw if self.arguments is None else to_json(self.arguments)
        if self.arguments is None and object_from_json(written) is not None:
            written = to_json(written)  # or it would pass for valid arguments
        object.__setattr__(self, "_written", written)

    async def run(self) -> Any:
        """Calls the tool's function with arguments of its declared types, and gives its result.

        A plain function runs on a worker thread, and a cancel abandons it there. If the call names
        no function, or its arguments do not validate, this raises a MoeError and runs nothing.
        """
        if (run := self._get_link()) is None:
            raise InvalidCallError(f"there is no tool named {self.name!r:.140} to run")
        if self.arguments is None:
            raise InvalidCallError(
                f"the arguments for {self.name} are not valid: {self.raw!r:.200} is malformed, or "
                "has a value of the wrong type"
            )
        return await cast("Awaitable[Any]", run(to_json(self.arguments)))

    def _in_message(self) -> Json:
        function = {"name": self.name, "arguments": self._written}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCallDelta:
    """The next piece of a call. A valid call's pieces join to the JSON of its arguments."""

    index: int
    """Its place in `reply.tool_calls`."""
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Token:
    """One generated id, the stop token included."""

    id: int
    position: int
    """Its index in `session.tokens`."""
    text: str
    """The next piece of the visible answer. It may be empty, and is never half a character,
    markup or part of a stop string."""
    reasoning: str = ""
    """The same for the model's reasoning."""
    tool_calls: tuple[ToolCall, ...] = ()
    """Those that this token completed."""
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()
    """The calls as they are written. Each call has one or more."""
    logprob: float | None = None
    """Before temperature, biases and penalties; None unless `logprobs` was asked for."""
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """The most likely `(id, logprob)` pairs at this position, best first."""
    drafted: bool = field(default=False, compare=False)
    """It came from a draft. Comparisons leave this out, since drafts change no reply."""
    finish_reason: FinishReason | None = None
    """Set on a stream's last token. After "length" the reply can be resumed."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    """What a reply has cost. Times are as its reader saw them, without the gaps between streams."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt whose state was already there."""
    generated_tokens: int = 0
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0
    """Of the tokens after the first; 0 until there is one."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Reply(_Linked, Generic[Answer_co]):
    """A reply from its start, across resumes."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[Token, ...]
    seed: int
    finish_reason: FinishReason | None
    """None if the reply was interrupted."""
    usage: Usage = field(default=Usage(), compare=False)

    @property
    def parsed(self) -> Answer_co:
        """An instance of `response_format` if that was a type, and otherwise None.

        Raises ValueError if the reply has no whole answer, or the type's own validators refuse it.
        """
        if (parse := self._get_link()) is None:
            return cast("Answer_co", None)
        if self.finish_reason == "tool_calls":
            raise ValueError("the reply calls tools, and has no answer to parse; add their results")
        if self.finish_reason != "stop":
            raise ValueError(
                f"the reply was cut short (finish_reason={self.finish_reason!r}), and has no whole "
                "answer to parse; resume it with generate(), or give it more room"
            )
        return cast("Answer_co", parse(self.text))
