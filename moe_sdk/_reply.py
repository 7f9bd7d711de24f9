"""Tokens and replies as users see them, and the record of a reply that is being written."""

import secrets
from array import array
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from moe_sdk._arguments import TokenArray
from moe_sdk._engine.job import Draw, DrawRules
from moe_sdk._progress import ProgressCallback
from moe_sdk._sampling import Sampling
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.visible import VisibleText

FinishReason: TypeAlias = Literal["stop", "length", "context", "tool_calls"]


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
    drafted: bool = False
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
    on_progress: ProgressCallback | None = None


class ReplyRecord:
    """Changes only when a token is handed to the application, never when the engine runs ahead."""

    def __init__(self, assets: TextAssets, *, starts_message: bool) -> None:
        self._assets = assets
        self._starts_message = starts_message
        self._visible = VisibleText()
        self._pieces: list[str] = []
        self._sampling = assets.sampling
        self.options = ReplyOptions()
        self.tokens: list[Token] = []
        self.first_position = 0
        self.tokens_left: int | None = None
        self.finish_reason: FinishReason | None = None
        self.opened = False
        self._seed = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def held_text(self) -> str:
        return self._visible.held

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
        sampling = self.options.sampling._over(session_sampling)._over(self._assets.sampling)
        if not self.opened:
            self.opened = True
            # Small enough to survive JSON in any language.
            self._seed = secrets.randbits(53) if sampling.seed is None else sampling.seed
        elif "sampling" in changes and self.options.sampling.seed is not None:
            self._seed = self.options.sampling.seed
        self._sampling = replace(sampling, seed=self._seed)

    def _stop_tokens(self) -> frozenset[int]:
        options = self.options
        return options.stop_tokens | (
            frozenset() if options.ignore_eos else self._assets.stop_tokens
        )

    def rules(self) -> DrawRules:
        return DrawRules(
            sampling=self._sampling,
            reply_position=self.first_position,
            token_limit=self._assets.token_limit,
            top_logprobs=self.options.logprobs,
            stop_tokens=self._stop_tokens(),
        )

    def extend(self, text: str) -> None:
        """Adds the application's own text, which no stop string cuts."""
        self._pieces.append(self._visible.flush() + text)

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self._assets.tokenizer
        if tokenizer is None:
            return b""
        data = tokenizer._visible_bytes(token)
        if self._starts_message and tokenizer._strips_first_space and not self._pieces:
            return data.removeprefix(b" ")
        return data

    def deliver(self, draw: Draw, position: int, context_length: int) -> Token:
        is_stop = draw.token in self._stop_tokens()
        data = b"" if is_stop else self._bytes_of(draw.token)
        text = self._visible.feed(data, self.options.stop_strings)
        if self.tokens_left is not None:
            self.tokens_left -= 1
        if is_stop or self._visible.stopped:
            self.finish_reason = "stop"
        elif position + 1 >= context_length:
            self.finish_reason = "context"
        elif self.tokens_left == 0:
            self.finish_reason = "length"
        if self.finished:
            text += self._visible.flush()
        self._pieces.append(text)
        token = Token(
            id=draw.token,
            position=position,
            text=text,
            logprob=draw.logprob,
            top_logprobs=draw.top_logprobs,
            finish_reason=self.finish_reason,
        )
        self.tokens.append(token)
        return token

    def without_stop_string(self, tokens: TokenArray) -> tuple[TokenArray, str]:
        """A raw session's tokens up to the reply's stop string, and text to follow them.

        The stop string may begin inside a token, whose visible part then has to be encoded anew.
        """
        tokenizer = self._assets.tokenizer
        if not self._visible.stopped or tokenizer is None:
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
            seed=self._seed,
            finish_reason=self.finish_reason,
        )
