"""Tokens and replies as users see them."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from moe_sdk._base.json_values import Json, object_from_json, to_json

FinishReason: TypeAlias = Literal["stop", "length", "context", "tool_calls"]


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall:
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

    def _in_message(self) -> Json:
        function = {"name": self.name, "arguments": self._written}
        return {"id": self.id, "type": "function", "function": function}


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
    logprob: float | None = None
    """Before temperature, biases and penalties; None unless `logprobs` was asked for."""
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """The most likely `(id, logprob)` pairs at this position, best first."""
    drafted: bool = field(default=False, compare=False)
    """It came from a draft. Comparisons leave this out, since drafts change no reply."""
    finish_reason: FinishReason | None = None
    """Set on a stream's last token. After "length" the reply can be resumed."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Reply:
    """A reply from its start, across resumes."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[Token, ...]
    seed: int
    finish_reason: FinishReason | None
    """None if the reply was interrupted."""
