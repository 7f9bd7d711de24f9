"""Tokens and replies as users see them, and the record of a reply that is being written."""

import secrets
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from moe_sdk._arguments import TokenArray
from moe_sdk._engine.job import Draw, DrawRules
from moe_sdk._progress import ProgressCallback
from moe_sdk._sampling import Sampling
from moe_sdk._speculation.protocol import Drafter, Verification
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.visible import VisibleText

FinishReason: TypeAlias = Literal["stop", "length", "context", "tool_calls"]

_LONGEST_PENDING_BYTES = 3


@dataclass(frozen=True, kw_only=True, slots=True)
class Token:
    """One generated id, the stop token included."""

    id: int
    position: int
    """Its index in `session.tokens`."""
    text: str
    """The next piece of the visible answer. It may be empty, and is never half a character, a
    control token or part of a stop string."""
    reasoning: str = ""
    tool_calls: tuple[Any, ...] = ()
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
    tool_calls: tuple[Any, ...] = ()
    tokens: tuple[Token, ...]
    seed: int
    finish_reason: FinishReason | None
    """None if the reply was interrupted."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ReplyOptions:
    """The checked keywords of `Session.stream`, which a reply keeps through resumes."""

    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop_strings: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None
    drafter: Drafter | None = None
    draft_length: int | None = None
    """None for "auto"."""
    on_verify: Callable[[Verification], object] | None = None
    on_progress: ProgressCallback | None = None


@dataclass(frozen=True, slots=True)
class Insert:
    """Tokens that the application appended to a chat's reply."""

    text: str
    first_position: int
    end_position: int
    pending: bytes
    """The start of a character in which they end."""


def _end_position(part: Token | Insert) -> int:
    return part.end_position if isinstance(part, Insert) else part.position + 1


@dataclass(eq=False, kw_only=True, slots=True)
class ReplyRecord:
    """Changes only when a token is handed to the application, never when the engine runs ahead."""

    assets: TextAssets
    starts_message: bool
    first_position: int = 0
    parts: list[Token | Insert] = field(default_factory=list)
    visible: VisibleText = field(default_factory=VisibleText)
    options: ReplyOptions = field(default_factory=ReplyOptions)
    tokens_left: int | None = None
    finish_reason: FinishReason | None = None
    seed: int | None = None
    """None until a stream has been opened on the reply."""
    _sampling: Sampling = field(default_factory=Sampling)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def tokens(self) -> list[Token]:
        return [part for part in self.parts if isinstance(part, Token)]

    @property
    def ends_with_draw(self) -> bool:
        return bool(self.parts) and isinstance(self.parts[-1], Token)

    @property
    def finished(self) -> bool:
        return self.finish_reason not in (None, "length")

    def open(self, changes: dict[str, Any], session_sampling: Sampling) -> None:
        """Starts or resumes the reply, with these of its options changed."""
        if self.finished:
            return
        self.options = replace(self.options, **changes)
        if "max_tokens" in changes or self.tokens_left == 0:
            self.tokens_left = self.options.max_tokens
        self.finish_reason = None
        sampling = self.options.sampling._over(session_sampling)._over(self.assets.sampling)
        if self.seed is None:
            # Small enough to survive JSON in any language.
            self.seed = secrets.randbits(53) if sampling.seed is None else sampling.seed
        elif "sampling" in changes and self.options.sampling.seed is not None:
            self.seed = self.options.sampling.seed
        self._sampling = replace(sampling, seed=self.seed)

    def copy(self) -> Self:
        """Without the application's drafter and callbacks."""
        options = replace(self.options, drafter=None, on_verify=None, on_progress=None)
        return replace(self, parts=list(self.parts), visible=self.visible.copy(), options=options)

    def _stop_tokens(self) -> frozenset[int]:
        options = self.options
        return options.stop_tokens | (
            frozenset() if options.ignore_eos else self.assets.stop_tokens
        )

    def rules(self) -> DrawRules:
        return DrawRules(
            sampling=self._sampling,
            reply_position=self.first_position,
            token_limit=self.assets.token_limit,
            top_logprobs=self.options.logprobs,
            stop_tokens=self._stop_tokens(),
        )

    def extend(self, text: str, tokens: TokenArray, first_position: int) -> None:
        """Adds the application's own tokens from that position on, which no stop string cuts."""
        text = self.visible.flush() + text
        for token in tokens[max(first_position, len(tokens) - _LONGEST_PENDING_BYTES) :]:
            self.visible.feed(self._bytes_of(token), ())
        self.parts.append(Insert(text, first_position, len(tokens), self.visible.pending))

    def _holds_nothing(self, part: Token | Insert) -> bool:
        """True only if no text or part of a character was held back after it."""
        if isinstance(part, Insert) or not part.text:
            return False
        # A token can release text that was held and hold its own, though the two are the same.
        repeats = any(part.text in stop for stop in self.options.stop_strings)
        return not repeats and part.text.encode() == self._bytes_of(part.id)

    def rewind(self, tokens: TokenArray) -> None:
        """Becomes what it was when the session had only these tokens, but for its options."""
        kept = [part for part in self.parts if _end_position(part) <= len(tokens)]
        if self.tokens_left is not None and self.options.max_tokens is not None:
            cut = sum(isinstance(part, Token) for part in self.parts[len(kept) :])
            self.tokens_left = min(self.tokens_left + cut, self.options.max_tokens)
        settled = next((n for n in range(len(kept), 0, -1) if self._holds_nothing(kept[n - 1])), 0)
        self.parts, self.visible, self.finish_reason = kept[:settled], VisibleText(), None
        for part in kept[settled:]:
            if isinstance(part, Insert):
                self.visible = VisibleText(pending=part.pending)
            else:
                text = self.visible.feed(self._bytes_of(part.id), ())
                self.visible.held = text[len(part.text) :]
            self.parts.append(part)
        first = _end_position(kept[-1]) if kept else self.first_position
        if first < len(tokens):  # the cut is inside an Insert
            data = b"".join(map(self._bytes_of, tokens[first:]))
            self.extend(data.decode(errors="ignore"), tokens, first)
        elif not kept:
            self.seed = None  # to go back to its start is to try again

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self.assets.tokenizer
        if tokenizer is None:
            return b""
        data = tokenizer._visible_bytes(token)
        if self.starts_message and tokenizer._strips_first_space and not self.parts:
            return data.removeprefix(b" ")
        return data

    def deliver(self, draw: Draw, position: int, context_length: int) -> Token:
        is_stop = draw.token in self._stop_tokens()
        data = b"" if is_stop else self._bytes_of(draw.token)
        text = self.visible.feed(data, self.options.stop_strings)
        if self.tokens_left is not None:
            self.tokens_left -= 1
        if is_stop or self.visible.stopped:
            self.finish_reason = "stop"
        elif position + 1 >= context_length:
            self.finish_reason = "context"
        elif self.tokens_left == 0:
            self.finish_reason = "length"
        if self.finished:
            text += self.visible.flush()
        token = Token(
            id=draw.token,
            position=position,
            text=text,
            logprob=draw.logprob,
            top_logprobs=draw.top_logprobs,
            drafted=draw.drafted,
            finish_reason=self.finish_reason,
        )
        self.parts.append(token)
        return token

    def without_stop_string(self, tokens: TokenArray) -> tuple[TokenArray, str]:
        """A raw session's tokens up to the reply's stop string, and text to follow them.

        The stop string may begin inside a token, whose visible part then has to be encoded anew.
        """
        tokenizer = self.assets.tokenizer
        if not self.visible.stopped or tokenizer is None:
            return array("i", tokens), ""
        text = self.text.encode()
        kept = offset = kept_offset = 0
        for count, token in enumerate(self.tokens, 1):
            data = tokenizer._visible_bytes(token.id)
            if not text.startswith(data, offset):
                break
            offset += len(data)
            if offset == len(text) or text[offset] & 0xC0 != 0x80:  # between characters
                kept, kept_offset = count, offset
        return tokens[: self.first_position + kept], text[kept_offset:].decode()

    def snapshot(self) -> Reply:
        return Reply(
            text=self.text,
            tokens=tuple(self.tokens),
            seed=self.seed or 0,
            finish_reason=self.finish_reason,
        )
