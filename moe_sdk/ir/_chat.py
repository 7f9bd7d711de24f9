"""How a family marks up its chats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

_Objects: TypeAlias = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Thinking:
    """Reasoning between two tokens, before the answer."""

    start: str = "<think>"
    end: str = "</think>"
    gap: str = "\n\n"
    """The newlines that the model writes after the end."""
    lead: str = ""
    """The newlines that begin a reply, unless the prompt has opened its reasoning."""
    label: str = ""
    """Text after the start, such as a channel's name, that is no part of the reasoning."""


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
    """Calls written as nested tags. `{name}` stands for a name in an opening tag.

    Whitespace between tags is optional. A `function` of `("{name}", "")` is a bare name, and each
    call then has its own `start` and `end`.
    """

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


@dataclass(frozen=True, kw_only=True, slots=True)
class NamedCalls:
    """Calls written as a name, and then an object with the arguments."""

    start: str
    end: str = ""
    function: tuple[str, str]
    """The text before the object, which holds `{name}` and may hold `{id}` later, and the text
    after it. If there is none after it, each call has its own `start` and `end`."""
    quote: str | None = None
    """With it, the object is not JSON: keys are bare, and strings stand unescaped between two."""

    def __post_init__(self) -> None:
        if not self.start or "{name}" not in self.function[0].partition("{id}")[0]:
            raise ValueError("NamedCalls needs a start, and {name} before any {id} in function[0]")


@dataclass(frozen=True, kw_only=True, slots=True)
class PreTokenizer:
    """How a byte-level tokenizer cuts text into words, which a GGUF only names."""

    patterns: Sequence[str] = ()
    """Regular expressions, as in a tokenizer.json. Each splits what the one before has left."""
    gpt2_words: bool = False
    """Whether GPT-2's own pattern follows `patterns`."""
    composes: bool = False
    """Whether text is first normalised to NFC."""
    whole_words_skip_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make."""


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
    gguf_pre_tokenizer: str | PreTokenizer | None = None
    """Replaces `tokenizer.ggml.pre`, if the converter's name for it is wrong or is not known."""
    thinking: Thinking | None = None
    efforts: Sequence[str] = ()
    """The values of `reasoning_effort` that the template knows. The nearest is passed."""
    calls: Sequence[JsonCalls | TaggedCalls | NamedCalls] = ()
    """The forms of tool calls. The first form that the template writes is used."""
    harmony: bool = False
    """Whether reasoning, calls and answers are messages on Harmony's channels."""
    renderer: Renderer | None = None
    """Renders the chats of a checkpoint that has no template."""
    prepare: Callable[[_Objects, _Objects, str], _Objects] | None = None
    """From the messages, the tools and the template's text, makes the messages that it needs.

    They come as for a `Renderer`, with results in the order of their calls, and must not be changed
    in place.
    """
    variants: Sequence[tuple[str, "ChatFormat"]] = ()
    """For families that share an architecture. The first format whose text occurs in the template
    replaces this one."""
