"""Chat messages, in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import orjson

from moe_sdk import _arguments

Message: TypeAlias = dict[str, Any]


def copied(message: Message) -> Message:
    copy: Message = orjson.loads(orjson.dumps(message))
    return copy


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def checked_message(message: object) -> Message:
    """A copy that later changes by the caller cannot reach."""
    if not isinstance(message, Mapping):
        raise TypeError(f"a message must be a dict, not {type(message).__name__}")
    if not _arguments.text("a message's role", message.get("role")):
        raise ValueError("a message's role must not be empty")
    content = message.get("content")
    if isinstance(content, list | tuple):
        if not all(map(_is_text_part, content)):
            raise ValueError("only text parts are supported: {'type': 'text', 'text': ...}")
    elif content is not None:
        _arguments.text("a message's content", content)
    try:
        return copied(dict(message))
    except orjson.JSONEncodeError as error:
        raise TypeError(f"a message must hold only JSON values: {error}") from None


def flattened(message: Message) -> Message:
    """The message with its content as one string, which is what templates expect."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return message | {"content": content}
