"""Renders a chat with the checkpoint's Jinja template as transformers does, or with its adapter."""

import functools
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from moe_sdk._base.errors import ModelFileError
from moe_sdk._base.json_values import Json
from moe_sdk._text import sandbox
from moe_sdk._text.markup.protocol import Markup
from moe_sdk._text.messages import (
    ChatSettings,
    Message,
    flattened,
    with_empty_replies,
    with_one_system_message,
)
from moe_sdk.ir import ChatFormat

_log = logging.getLogger(__name__)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    def __init__(
        self,
        file: Path,
        source: str | None,
        chat: ChatFormat,
        markup: Markup,
        named_tokens: Mapping[str, str],
    ) -> None:
        """If `source` is None, `chat` must have a renderer."""
        self._file = file
        self._source = source or ""
        self._renderer = None if source else chat.renderer
        self._efforts = chat.efforts
        self._markup = markup
        self._tokenizer = markup.tokenizer
        self._named_tokens = named_tokens

    @functools.cached_property
    def _template(self) -> sandbox.Template:
        """Compiled at first use, so that a broken template does not rule out raw sessions."""
        return sandbox.Template(self._file, self._source)

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer._shielded(value)
        if isinstance(value, list):
            return [self._shielded(item) for item in value]
        if isinstance(value, dict):
            return {self._shielded(key): self._shielded(item) for key, item in value.items()}
        return value

    def _prepared(self, message: Message) -> Message:
        flat = flattened(message)
        prepared: Message = self._shielded(flat)
        if flat["role"] == "assistant":  # where templates look for a reply's own reasoning
            prepared["content"] = self._tokenizer._shielded(flat["content"], markers=False)
        if flat["role"] == "developer" and "developer" not in self._source:
            prepared["role"] = "system"
        return prepared

    def render(self, messages: Sequence[Message], settings: ChatSettings, now: datetime) -> str:
        """The prompt for the assistant's next message. It is slow: call it off the loop."""
        tools = [self._shielded(tool.schema()) for tool in settings.tools]
        prepared, tools = self._markup.adapt(list(map(self._prepared, messages)), tools)
        try:
            text = self._render(prepared, tools, settings, now)
        except ValueError:
            mended = with_empty_replies(with_one_system_message(prepared))
            if mended == prepared:
                raise
            # The template's error is not logged, since it may quote the messages.
            _log.debug("%s: rejected a chat; trying again with its roles in order", self._file)
            text = self._render(mended, tools, settings, now)
        return self._markup.without_reasoning(text) if settings.thinking is False else text

    def _render(
        self, messages: list[Message], tools: list[Json], settings: ChatSettings, now: datetime
    ) -> str:
        thinking, effort = settings.thinking, settings.effort(self._efforts)
        switches = {"enable_thinking": thinking, "reasoning_effort": effort}
        try:
            if self._renderer is not None:
                return self._renderer(
                    messages=messages, tools=tools, thinking=thinking, effort=effort
                )
            variables = {
                **self._named_tokens,
                "messages": messages,
                "add_generation_prompt": True,
                "tools": tools or None,
                "documents": None,
                "raise_exception": _raise_exception,
                "strftime_now": now.strftime,
                **{name: value for name, value in switches.items() if value is not None},
            }
            return self._template.render(variables)
        except ModelFileError:
            raise
        except Exception as error:
            raise ValueError(f"the chat template rejected the messages: {error}") from error
