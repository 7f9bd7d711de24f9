"""What a session holds: accepted tokens and messages, and the edits recorded since.

Edits touch nothing until they have been tokenized and found to fit. So a cancelled call has
nothing to undo, and rejecting a prompt is only forgetting its edits.
"""

import math
from array import array
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise, takewhile
from typing import Self

from moe_sdk._base.errors import ContextOverflowError
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.overflow import choose_cut, kept_messages, prompt_room, system_messages
from moe_sdk._conversation.reply_builder import ReplyBuilder, link_calls
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.messages import ChatSettings, Message, is_system
from moe_sdk._types.reply import Reply
from moe_sdk._types.tokens import common_prefix_length


@dataclass(frozen=True, kw_only=True, slots=True)
class Edit:
    is_chat: bool
    reply: ReplyBuilder | None
    """The reply that this edit calls for; None if it extends the one before."""
    messages: list[Message] = field(default_factory=list)
    replaces_messages: bool = False
    appended: "str | TokenArray | None" = None
    text: str = ""
    """What is appended to a chat, as text."""


@dataclass(frozen=True, slots=True)
class Tokenized:
    tokens: TokenArray
    reply_position: int
    """Where a new reply among the tokens starts."""
    preamble_length: int | None
    """How many of them other sessions are likely to share, if that was worked out."""


@dataclass(kw_only=True, slots=True)
class Prompt:
    """The history as some edits would leave it. It shares nothing that changes, so `tokenize`
    can run on another thread and be abandoned there."""

    assets: TextAssets
    now: datetime
    is_chat: bool
    messages: list[Message]
    reply: ReplyBuilder
    settings: ChatSettings
    added_text: str | None = None
    """What the edits wrote in that reply."""
    start: "TokenArray | None" = None
    """None if the tokens start with the rendered messages."""
    pieces: "list[str | TokenArray]" = field(default_factory=list)
    cut: int | None = None
    """The messages before this one are left out, and more if need be. None if none may be."""

    @property
    def is_quick(self) -> bool:
        return self.start is not None and not any(isinstance(each, str) for each in self.pieces)

    def reply_messages(self) -> list[Message]:
        """The reply as one message, or none if it is empty."""
        message = self.reply.message(self.added_text) if self.is_chat else None
        return [] if message is None else [message]

    def _rendered(self, messages: list[Message], context_length: int) -> TokenArray:
        text = self.assets.require_template().render(messages, self.settings, self.now)
        tokenizer = self.assets.require_tokenizer()
        tokenizer._refuse_if_far_too_long(text, context_length)
        return tokenizer._encode_markup(text)

    def _fitted(self, context_length: int, limit: int) -> TokenArray:
        """Moves the cut if it must."""
        if self.cut is None:
            return self._rendered(self.messages, limit)
        latest: dict[int, TokenArray] = {}

        def count(messages: list[Message]) -> float:
            try:
                latest.clear()
                latest[len(messages)] = tokens = self._rendered(messages, context_length)
            except ContextOverflowError:
                return math.inf
            return len(tokens)

        encode = self.assets.require_tokenizer()._encode_more
        added = sum(len(encode(each) if isinstance(each, str) else each) for each in self.pieces)
        room = prompt_room(context_length, self.reply.options.max_tokens) - added
        self.cut = choose_cut(self.messages, self.cut, room, count)
        kept = kept_messages(self.messages, self.cut)
        return latest.get(len(kept)) or self._rendered(kept, limit)

    def tokenize(
        self, context_length: int, *, find_preamble: bool = False, limit: int = 0
    ) -> Tokenized:
        """It gives up on a text with far more tokens than the context and than `limit`."""
        preamble_length, limit = None, max(limit, context_length)
        for piece in self.pieces:
            if isinstance(piece, str):
                self.assets.require_tokenizer()._refuse_if_far_too_long(piece, limit)
        if self.start is None:
            tokens = self._fitted(context_length, limit)
            preamble_length = self._system_length(tokens, limit) if find_preamble else None
        else:
            tokens = self.start[:]
        rendered = len(tokens)
        for piece in self.pieces:
            starts_text = not tokens
            if isinstance(piece, str):
                tokenizer = self.assets.require_tokenizer()
                tokens.extend(self.assets.start_tokens if starts_text else ())
                tokens += tokenizer._encode(piece) if starts_text else tokenizer._encode_more(piece)
            else:
                tokens += piece
            preamble_length = len(tokens) if starts_text else preamble_length
        return Tokenized(tokens, rendered if self.is_chat else len(tokens), preamble_length)

    def _system_length(self, tokens: TokenArray, context_length: int) -> int:
        """How many of the tokens are the same whatever the user says first."""
        other = [*system_messages(self.messages), {"role": "user", "content": "\x01"}]
        try:
            return common_prefix_length(tokens, self._rendered(other, context_length))
        except ValueError:
            return 0


def text_of(assets: TextAssets, piece: "str | TokenArray") -> str:
    if isinstance(piece, str):
        return piece
    return b"".join(map(assets.require_tokenizer()._visible_bytes, piece)).decode(errors="ignore")


@dataclass(eq=False, kw_only=True, slots=True)
class History:
    assets: TextAssets
    accepted_reply: ReplyBuilder
    earlier_reply: ReplyBuilder | None = None
    """The last reply that was streamed before the accepted one."""
    accepted_as_chat: bool | None = None
    accepted_messages: list[Message] = field(default_factory=list)
    """The messages before the accepted reply."""
    tokens: TokenArray = field(default_factory=lambda: array("i"))
    settings: ChatSettings = field(default_factory=ChatSettings)
    """The settings for the next prompt that is rendered."""
    accepted_settings: ChatSettings = field(default_factory=ChatSettings)
    preamble_length: int = 0
    drops_oldest: bool = False
    cut: int = 0
    """Where the accepted messages that are in the tokens start, after the system's."""
    edits: list[Edit] = field(default_factory=list)
    now: datetime = field(default_factory=datetime.now)
    """Fixed, or a template's date would void the state at midnight."""

    @classmethod
    def empty(cls, assets: TextAssets) -> Self:
        return cls(assets=assets, accepted_reply=ReplyBuilder(assets=assets, starts_message=False))

    def copy(self) -> Self:
        """Messages never change, so the copy shares them."""
        return replace(
            self,
            accepted_reply=self.accepted_reply.copy(),
            earlier_reply=self.earlier_reply and self.earlier_reply.copy(),
            tokens=self.tokens[:],
            edits=[replace(edit, reply=edit.reply and edit.reply.copy()) for edit in self.edits],
        )

    @property
    def is_chat(self) -> bool | None:
        """None until the session has content."""
        return self.edits[-1].is_chat if self.edits else self.accepted_as_chat

    @property
    def edit_count(self) -> int:
        return len(self.edits)

    @property
    def system_edit_count(self) -> int:
        """How many of the first edits only add system messages."""
        only = (bool(edit.messages) and all(map(is_system, edit.messages)) for edit in self.edits)
        return sum(takewhile(bool, only))

    @property
    def edits_to_read_first(self) -> int:
        """How many edits to accept first, because they append to a reply that a later one ends.

        Only the tokens can tell which of that text is reasoning, or a call.
        """
        count = 0
        for number, (edit, later) in enumerate(pairwise(self.edits), 1):
            if later.replaces_messages:
                count = 0
            elif not count and edit.is_chat and edit.appended is not None and later.reply:
                count = number
        return count

    @property
    def reply(self) -> ReplyBuilder:
        """The reply that a stream would write now."""
        return next(
            (edit.reply for edit in reversed(self.edits) if edit.reply), self.accepted_reply
        )

    def latest_reply(self) -> Reply | None:
        records = [self.earlier_reply, self.accepted_reply, *(edit.reply for edit in self.edits)]
        opened = [record for record in records if record and record.seed is not None]
        return opened[-1].snapshot() if opened else None

    def messages(self) -> list[Message]:
        prompt = self._fold(self.edits)
        return prompt.messages + prompt.reply_messages()

    def check_chat(self) -> None:
        if self.is_chat is False:
            raise ValueError("this is a raw session: extend it with append(), or open another")
        self.assets.require_template()

    def _new_reply(self, *, is_chat: bool) -> ReplyBuilder:
        tools = self.settings.tools if is_chat else ()
        return ReplyBuilder(assets=self.assets, starts_message=is_chat, tools=tools)

    def configure(self, settings: ChatSettings) -> None:
        """A reply that has begun keeps the prompt that it has."""
        self.settings = settings
        self._render_again_if_outdated()
        accepted = self.accepted_reply
        if accepted.tools == settings.tools:  # which may have other functions behind them
            accepted.set_tools(settings.tools)
        link_calls(accepted.tool_calls, settings.tools)
        for edit in self.edits:
            if edit.reply is not None and edit.is_chat:
                edit.reply.set_tools(settings.tools)

    def make_room(self, context_length: int, max_tokens: int | None) -> None:
        """For a prompt that was tokenized before its reply's `max_tokens` was known."""
        if self.drops_oldest and len(self.tokens) > prompt_room(context_length, max_tokens):
            self._render_again()

    def _render_again_if_outdated(self) -> None:
        if self.settings != self.accepted_settings:
            self._render_again()

    def _render_again(self) -> None:
        accepted = self.accepted_reply
        if self.accepted_as_chat and not accepted.parts and not self.edits:
            self.add_messages([], replace=False)
            self.reply.options, self.reply.tokens_left = accepted.options, accepted.tokens_left
            self.reply.script_line = accepted.script_line

    def add_messages(self, messages: list[Message], *, replace: bool) -> None:
        reply = self._new_reply(is_chat=True)
        self.edits.append(
            Edit(is_chat=True, reply=reply, messages=messages, replaces_messages=replace)
        )

    def append(self, piece: "str | TokenArray") -> None:
        is_chat = bool(self.is_chat)
        extends = is_chat and not self.reply.finished
        reply = None if extends else self._new_reply(is_chat=is_chat)
        text = text_of(self.assets, piece) if is_chat else ""
        self.edits.append(Edit(is_chat=is_chat, reply=reply, appended=piece, text=text))

    def _fold(self, edits: list[Edit]) -> Prompt:
        prompt = Prompt(
            assets=self.assets,
            now=self.now,
            is_chat=bool(self.is_chat),
            messages=list(self.accepted_messages),
            reply=self.accepted_reply,
            settings=self.settings,
        )
        for edit in edits:
            if edit.reply is not None and edit.is_chat:
                if edit.replaces_messages:
                    prompt.messages = []
                else:
                    prompt.messages += prompt.reply_messages()
                prompt.messages += edit.messages
                prompt.added_text, prompt.pieces = None, []
            prompt.reply = edit.reply or prompt.reply
            if (piece := edit.appended) is None:
                continue
            if edit.is_chat:
                begins = isinstance(piece, str) and not (prompt.pieces or prompt.reply.parts)
                if begins and self.assets.markup is not None:
                    prompt.pieces.append(array("i", self.assets.markup.answer_start))
                prompt.added_text = (prompt.added_text or "") + edit.text
            prompt.pieces.append(piece)
        return prompt

    def prompt(self, edit_count: int) -> Prompt:
        """What the first `edit_count` edits would make."""
        prompt = self._fold(self.edits[:edit_count])
        if self.drops_oldest:
            stands = prompt.messages[: self.cut + 1] == self.accepted_messages[: self.cut + 1]
            prompt.cut = self.cut if stands else 0
        if not prompt.is_chat:
            prompt.start, remainder = self.accepted_reply.without_stop_string(self.tokens)
            prompt.pieces[:0] = [remainder] if remainder else []
        elif prompt.reply is self.accepted_reply:
            prompt.start = array("i", self.tokens)
        return prompt

    def accept(self, edit_count: int, prompt: Prompt, tokenized: Tokenized) -> None:
        first_added = len(self.tokens)
        if prompt.reply is not self.accepted_reply:
            if self.accepted_reply.seed is not None:
                self.earlier_reply = self.accepted_reply
            first_added = tokenized.reply_position
            self.accepted_settings, self.cut = prompt.settings, prompt.cut or 0
            prompt.reply.begin(tokenized.tokens, first_added)
        if prompt.is_chat and prompt.pieces:
            prompt.reply.extend(tokenized.tokens, first_added)
        self.accepted_as_chat, self.accepted_messages = prompt.is_chat, prompt.messages
        self.accepted_reply, self.tokens = prompt.reply, tokenized.tokens
        if tokenized.preamble_length is not None:
            self.preamble_length = tokenized.preamble_length
        del self.edits[:edit_count]

    def check_rewind(self, length: int) -> None:
        if self.is_chat and any(edit.reply for edit in self.edits):
            raise ValueError(
                "in a chat, rewind() cuts only within the latest reply, and messages have been "
                "added since; edit them with set_messages()"
            )
        first = self.accepted_reply.first_position if self.is_chat else 0
        if length < first:
            raise ValueError(
                f"in a chat, rewind() cuts only within the latest reply, which starts at token "
                f"{first}; edit earlier messages with set_messages()"
            )
        if length > len(self.tokens):
            raise ValueError(
                f"cannot rewind to {length} tokens: the session has {len(self.tokens)}"
                + "; await prefill() to tokenize what was appended" * bool(self.edits)
            )

    def rewind(self, length: int) -> None:
        """What was appended but not yet tokenized lies past the cut, and goes too."""
        self.edits.clear()
        if length == len(self.tokens):
            self._render_again_if_outdated()
            return
        self.tokens = self.tokens[:length]
        # A copy, since a task that was stopped may still be about to read the old one.
        reply = replace(self.accepted_reply.copy(), options=self.accepted_reply.options)
        if length < reply.first_position:
            reply = ReplyBuilder(assets=self.assets, starts_message=False, first_position=length)
        else:
            reply.rewind(self.tokens)
        self.accepted_reply, self.earlier_reply = reply, None
        self.preamble_length = min(self.preamble_length, length)
        self._render_again_if_outdated()

    def keep_edits(self, count: int) -> None:
        del self.edits[count:]
