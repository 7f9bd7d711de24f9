"""How a family marks up its chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, kw_only=True, slots=True)
class Thinking:
    """Reasoning between two tokens, before the answer."""

    start: str = "<think>"
    end: str = "</think>"
    gap: str = "\n\n"
    """The newlines that the model writes after the end."""


@dataclass(frozen=True, kw_only=True, slots=True)
class JsonCalls:
    """Calls written as `{"name": ..., "arguments": {...}}`."""

    start: str
    end: str | None = None
    """If given, each call is on a line of its own between the two. If not, one list follows."""
    other_starts: Sequence[str] = ()
    """What the model writes for `start` at times."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TaggedCalls:
    """Calls written as nested tags, a line apart. `{name}` stands for a name in an opening tag."""

    start: str
    end: str
    function: tuple[str, str]
    parameter: tuple[str, str]
    json_parameter: str | None = None
    """The opening tag of a value that is not a string. Without one, the tool's schema tells."""
    shares_block: bool = False
    """Several calls go between one start and its end."""
    lead: str = ""
    """What comes before the start, even with no answer."""


class Renderer(Protocol):
    def __call__(
        self,
        *,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        thinking: bool | None,
        effort: str | None,
    ) -> str:
        """The prompt for the assistant's next message. Called on a worker thread.

        Each message's content is a string, and each call's arguments a dict. ValueError rejects
        the messages.
        """


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatFormat:
    """What a family needs beyond its checkpoint's own tokenizer and chat template.

    Whatever needs a token that the vocabulary lacks is ignored.
    """

    stop_tokens: Sequence[str] = ()
    """More tokens that end a reply."""
    control_tokens: Sequence[str] = ()
    """More tokens that text must never become, though the tokenizer does not call them special."""
    gguf_pre_tokenizer: str | None = None
    """Replaces `tokenizer.ggml.pre`, for a family that the converter mislabels."""
    thinking: Thinking | None = None
    efforts: Sequence[str] = ()
    """The values of `reasoning_effort` that the template knows. The nearest is passed."""
    calls: Sequence[JsonCalls | TaggedCalls] = ()
    """The first that the template writes is used."""
    harmony: bool = False
    """Reasoning, calls and answers are messages on Harmony's channels."""
    renderer: Renderer | None = None
    """For a checkpoint that has no template."""
