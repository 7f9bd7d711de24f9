"""What a session holds: accepted tokens and messages, and the edits recorded since.

Edits touch nothing until they have been tokenized and found to fit. So a cancelled call has
nothing to undo, and rejecting a prompt is only forgetting its edits.
"""

from array import array
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile

from moe_sdk._arguments import TokenArray
from moe_sdk._reply import Reply, ReplyRecord
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.messages import Message


@dataclass(frozen=True, kw_only=True, slots=True)
class _Edit:
    is_chat: bool
    reply: ReplyRecord | None
    """The reply that this edit calls for; None if it extends the one before."""
    messages: list[Message] = field(default_factory=list)
    replaces_messages: bool = False
    appended: "str | TokenArray | None" = None


@dataclass(kw_only=True, slots=True)
class Prompt:
    """The history as some edits would leave it. It shares nothing that changes, so `tokenize`
    can run on another thread and be abandoned there."""

    assets: TextAssets
    now: datetime
    is_chat: bool
    messages: list[Message]
    reply: ReplyRecord
    reply_text: str
    """All that the reply says so far."""
    added_text: str = ""
    """The part of that which the edits wrote."""
    start: "TokenArray | None" = None
    """None if the tokens start with the rendered messages."""
    pieces: "list[str | TokenArray]" = field(default_factory=list)

    @property
    def is_quick(self) -> bool:
        return self.start is not None and not any(isinstance(each, str) for each in self.pieces)

    def all_messages(self) -> list[Message]:
        if self.is_chat and (self.reply_text or self.reply.tokens):
            return [*self.messages, {"role": "assistant", "content": self.reply_text}]
        return self.messages

    def tokenize(self) -> tuple[TokenArray, int]:
        """The tokens, and the position at which a new reply among them starts."""
        if self.start is None:
            tokens = self.assets.require_template().encode(self.messages, self.now)
        else:
            tokens = self.start
        rendered = len(tokens)
        starts_text = not self.start
        for piece in self.pieces:
            if isinstance(piece, str):
                tokenizer = self.assets.require_tokenizer()
                tokens += tokenizer._encode(piece) if starts_text else tokenizer._encode_more(piece)
            else:
                tokens += piece
            starts_text = False
        return tokens, rendered if self.is_chat else len(tokens)


class History:
    def __init__(self, assets: TextAssets) -> None:
        self._assets = assets
        self._now = datetime.now()  # fixed, or a template's date would void the state at midnight
        self._is_chat: bool | None = None
        self._messages: list[Message] = []
        self._reply = ReplyRecord(assets, starts_message=False)
        self._earlier_reply: ReplyRecord | None = None
        self._edits: list[_Edit] = []
        self.tokens: TokenArray = array("i")

    @property
    def is_chat(self) -> bool | None:
        """None until the session has content."""
        return self._edits[-1].is_chat if self._edits else self._is_chat

    @property
    def edit_count(self) -> int:
        return len(self._edits)

    @property
    def system_edit_count(self) -> int:
        """How many of the first edits only add system messages."""
        roles = ({message["role"] for message in edit.messages} for edit in self._edits)
        return sum(1 for _ in takewhile(lambda each: each == {"system"}, roles))

    @property
    def reply(self) -> ReplyRecord:
        """The one that a stream would write now."""
        return next((edit.reply for edit in reversed(self._edits) if edit.reply), self._reply)

    def latest_reply(self) -> Reply | None:
        records = [self._earlier_reply, self._reply, *(edit.reply for edit in self._edits)]
        opened = [record for record in records if record and record.opened]
        return opened[-1].snapshot() if opened else None

    def messages(self) -> list[Message]:
        return self._fold(self._edits).all_messages()

    def check_chat(self) -> None:
        if self.is_chat is False:
            raise ValueError("this is a raw session: extend it with append(), or open another")
        self._assets.require_template()

    def add_messages(self, messages: list[Message], *, replace: bool) -> None:
        reply = ReplyRecord(self._assets, starts_message=True)
        self._edits.append(
            _Edit(is_chat=True, reply=reply, messages=messages, replaces_messages=replace)
        )

    def append(self, piece: "str | TokenArray") -> None:
        is_chat = bool(self.is_chat)
        extends = is_chat and not self.reply.finished
        reply = None if extends else ReplyRecord(self._assets, starts_message=is_chat)
        self._edits.append(_Edit(is_chat=is_chat, reply=reply, appended=piece))

    def _fold(self, edits: list[_Edit]) -> Prompt:
        prompt = Prompt(
            assets=self._assets,
            now=self._now,
            is_chat=bool(self.is_chat),
            messages=list(self._messages),
            reply=self._reply,
            reply_text=self._reply.text,
        )
        for edit in edits:
            if edit.reply is not None and edit.is_chat:
                prompt.messages = [] if edit.replaces_messages else prompt.all_messages()
                prompt.messages += edit.messages
                prompt.reply_text, prompt.added_text, prompt.pieces = "", "", []
            prompt.reply = edit.reply or prompt.reply
            if (piece := edit.appended) is None:
                continue
            if edit.is_chat:
                text = self._text_of(piece)
                prompt.reply_text += text if prompt.pieces else prompt.reply.held_text + text
                prompt.added_text += text
            prompt.pieces.append(piece)
        return prompt

    def _text_of(self, piece: "str | TokenArray") -> str:
        if isinstance(piece, str):
            return piece
        visible_bytes = self._assets.require_tokenizer()._visible_bytes
        return b"".join(map(visible_bytes, piece)).decode(errors="ignore")

    def prompt(self, edit_count: int) -> Prompt:
        """What the first `edit_count` edits would make."""
        prompt = self._fold(self._edits[:edit_count])
        if not prompt.is_chat:
            prompt.start, remainder = self._reply.without_stop_string(self.tokens)
            prompt.pieces[:0] = [remainder] if remainder else []
        elif prompt.reply is self._reply:
            prompt.start = array("i", self.tokens)
        return prompt

    def accept(self, prompt: Prompt, tokens: TokenArray, reply_position: int) -> None:
        if prompt.reply is not self._reply:
            if self._reply.opened:
                self._earlier_reply = self._reply
            prompt.reply.first_position = reply_position
        if prompt.is_chat and prompt.pieces:
            prompt.reply.extend(prompt.added_text)
        self._is_chat, self._messages, self._reply = prompt.is_chat, prompt.messages, prompt.reply
        self.tokens = tokens
        self._edits.clear()

    def keep_edits(self, count: int) -> None:
        del self._edits[count:]
