"""Renders a chat with the checkpoint's Jinja template as transformers does, or with its adapter."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, cast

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
    with_results_in_order,
)
from moe_sdk.ir import ChatFormat, Renderer

_log = logging.getLogger(__name__)

_MOST_ROLES = 16


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


@dataclass(frozen=True)
class TemplateSource:
    file: Path
    text: str

    @functools.cached_property
    def compiled(self) -> sandbox.Template:
        """Compiled at first use, so that a broken template does not rule out raw sessions."""
        return sandbox.Template(self.file, self.text)


class ChatTemplate:
    def __init__(
        self,
        plain: TemplateSource | None,
        for_tools: TemplateSource | None,
        chat: ChatFormat,
        markup: Markup,
        named_tokens: Mapping[str, str],
    ) -> None:
        """Without the sources, `chat` must have a renderer."""
        is_rendered = chat.renderer is not None and not (plain and plain.text)
        self.sources = (None, None) if is_rendered else (plain, for_tools)
        self._renderer = chat.renderer
        self._prepare = chat.prepare
        self._efforts = chat.efforts
        self._markup = markup
        self._tokenizer = markup.tokenizer
        self._named_tokens = named_tokens
        self._printed: dict[tuple[bool, str, bool], bool] = {}

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer._shielded(value)
        if isinstance(value, list):
            return [self._shielded(item) for item in value]
        if isinstance(value, dict):
            return {self._shielded(key): self._shielded(item) for key, item in value.items()}
        return value

    def _prepared(self, message: Message, source: str) -> Message:
        flat = flattened(message)
        prepared: Message = self._shielded(flat)
        if flat["role"] == "assistant":  # where templates look for a reply's own reasoning
            prepared["content"] = self._tokenizer._shielded(flat["content"], markers=False)
        if flat["role"] == "developer" and "developer" not in source:
            prepared["role"] = "system"
        return prepared

    def render(self, messages: Sequence[Message], settings: ChatSettings, now: datetime) -> str:
        """The prompt for the assistant's next message. It is slow: call it off the loop."""
        source = self.sources[bool(settings.tools)]
        wording = source.text if source else ""
        prepared = [self._prepared(message, wording) for message in messages]
        if self._prepare is not None or "tool_call_id" not in wording:
            prepared = with_results_in_order(prepared)
        tools = [self._shielded(tool.schema()) for tool in settings.tools]
        prepared, tools = self._markup.adapt(prepared, tools)
        try:
            text = self._render_whole(prepared, tools, settings, now)
        except ValueError:
            mended = with_empty_replies(with_one_system_message(prepared))
            if mended == prepared:
                raise
            # The template's error is not logged, since it may quote the messages.
            _log.debug("the template rejected a chat; trying again with its roles in order")
            text = self._render_whole(mended, tools, settings, now)
        if source is not None and not text.strip():
            raise ModelFileError(f"{source.file}: its chat template is empty, or writes nothing")
        return self._markup.without_reasoning(text) if settings.thinking is False else text

    def _render_whole(
        self, messages: list[Message], tools: list[Json], settings: ChatSettings, now: datetime
    ) -> str:
        """Many templates pass over a role that they do not know. Each role is tried once."""
        text = self._render(messages, tools, settings, now)
        places = {
            (bool(tools), message["role"], index == 0): index
            for index, message in enumerate(messages if text.strip() else ())
            if message["role"] not in ("user", "assistant") and message["content"]
        }
        for key, index in itertools.islice(places.items(), _MOST_ROLES):
            if (is_printed := self._printed.get(key)) is None:
                marked = list(messages)
                marked[index] = marked[index] | {"content": "?" + marked[index]["content"]}
                is_printed = self._render(marked, tools, settings, now) != text
                if len(self._printed) < _MOST_ROLES:
                    self._printed[key] = is_printed
            if not is_printed and key[1:] == ("system", True):
                _log.warning("the chat template leaves out the system message")
            elif not is_printed:
                raise ValueError(f"the chat template would leave out a message of role {key[1]!r}")
        return text

    def _render(
        self, messages: list[Message], tools: list[Json], settings: ChatSettings, now: datetime
    ) -> str:
        thinking, effort = settings.thinking, settings.effort(self._efforts)
        switches = {"enable_thinking": thinking, "thinking": thinking, "reasoning_effort": effort}
        try:
            if (source := self.sources[bool(tools)]) is None:
                return cast(Renderer, self._renderer)(
                    messages=messages, tools=tools, thinking=thinking, effort=effort
                )
            prepare = self._prepare
            variables = {
                **self._named_tokens,
                "messages": list(prepare(messages, tools, source.text)) if prepare else messages,
                "add_generation_prompt": True,
                "tools": tools or None,
                "documents": None,
                "raise_exception": _raise_exception,
                "strftime_now": now.strftime,
                **{name: value for name, value in switches.items() if value is not None},
                **self._shielded(settings.variables),
            }
            return source.compiled.render(variables)
        except ModelFileError:
            raise
        except Exception as error:
            raise ValueError(f"the chat template rejected the messages: {error}") from error
