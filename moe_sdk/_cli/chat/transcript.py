"""A conversation as text, which is the truth: a session and its state are caches of it."""

import dataclasses
from typing import Any, Self, TypeAlias

import orjson

Message: TypeAlias = dict[str, Any]

FORMAT = "moe-sdk-conversation"
VERSION = 1

_RECAP = "(A summary of our conversation so far: {summary})\n\n{message}"


class ChatError(ValueError):
    """Something that the user can put right, and after which the chat goes on."""


def _is_message(message: object, index: int) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") == ("user", "assistant")[index % 2]
        and isinstance(message.get("content"), str)
        and isinstance(message.get("reasoning_content", ""), str)
    )


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Transcript:
    model: str = ""
    """The one that last replied."""
    system: str | None = None
    messages: tuple[Message, ...] = ()
    """All that was said. The user's are at the even indices, and the replies at the odd."""
    summary: str = ""
    summarized: int = 0
    """How many of the messages the model no longer sees, but for the summary."""
    unfinished: bool = False
    """The last message has no reply yet, or is a reply that was cut short."""

    @property
    def last_turn(self) -> int:
        """The index of the user's last message."""
        return max(0, len(self.messages) - 1) // 2 * 2

    def context(self) -> list[Message]:
        """What the model sees. The summary opens the user's first message: a system message
        would displace the template's own, and a made-up reply would be imitated."""
        head = [] if self.system is None else [{"role": "system", "content": self.system}]
        recent = list(self.messages[self.summarized :])
        if self.summary and recent:
            text = _RECAP.format(summary=self.summary, message=recent[0]["content"])
            recent[0] = {"role": "user", "content": text}
        return [*head, *recent]

    def cut(self, length: int) -> Self:
        """Its first messages. A summary that tells of later ones goes too."""
        kept = dataclasses.replace(self, messages=self.messages[:length], unfinished=length % 2 > 0)
        if length < self.summarized:
            return dataclasses.replace(kept, summary="", summarized=0)
        return kept

    def asking(self, text: str) -> Self:
        """With a new message, in place of one that got no reply."""
        kept = self.cut(len(self.messages) // 2 * 2)
        messages = (*kept.messages, {"role": "user", "content": text})
        return dataclasses.replace(kept, messages=messages, unfinished=True)

    def answered(self, text: str, reasoning: str, *, unfinished: bool) -> Self:
        """With this as the whole reply to the user's last message."""
        reply = {"role": "assistant", "content": text}
        reply |= {"reasoning_content": reasoning} if reasoning else {}
        messages = (*self.messages[: self.last_turn + 1], reply)
        return dataclasses.replace(self, messages=messages, unfinished=unfinished)

    def encode(self) -> bytes:
        record = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        return orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raises ValueError, with words that can follow the file's name."""
        try:
            record = orjson.loads(content.decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"is damaged: {error}") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError("is not a saved conversation")
        if record.get("version") != VERSION:
            raise ValueError("is damaged, or was saved by a later moe-sdk; upgrade")
        match record:
            case {
                "model": str(model),
                "system": str() | None as system,
                "messages": list(messages),
                "summary": str(summary),
                "summarized": int(summarized),
                "unfinished": bool(unfinished),
            } if summarized in range(0, len(messages) + 1, 2):
                pass
            case _:
                raise ValueError("is damaged: a key is missing or has a wrong value")
        for index, message in enumerate(messages):
            if not _is_message(message, index):
                raise ValueError(f"is damaged at message {index + 1}")
        return cls(
            model=model,
            system=system,
            messages=tuple(messages),
            summary=summary,
            summarized=summarized,
            unfinished=len(messages) % 2 > 0 or (unfinished and summarized < len(messages)),
        )
