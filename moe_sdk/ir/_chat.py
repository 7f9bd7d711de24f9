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
    """With an end tag, each call is on its own line between the tags. Without, one list follows."""
    other_starts: Sequence[str] = ()
    """Other spellings that the model sometimes writes in place of `start`."""
    bare: bool = False
    """Whether a call is one object with "parameters", which mostly comes without `start`."""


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
    """Whether several calls go between one start tag and its end tag."""
    lead: str = ""
    """The text before the start tag, even if no answer precedes the calls."""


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
    """The forms of tool calls. The first form that the template writes is used."""
    harmony: bool = False
    """Whether reasoning, calls and answers are messages on Harmony's channels."""
    renderer: Renderer | None = None
    """Renders the chats of a checkpoint that has no template."""
