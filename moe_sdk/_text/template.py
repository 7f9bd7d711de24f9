"""Renders a chat with the checkpoint's Jinja template as transformers does, or with its adapter.

A template is code from a download, so it runs in Jinja's sandbox.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe_sdk._errors import ModelFileError
from moe_sdk._text.json_values import Json
from moe_sdk._text.markup.protocol import Markup
from moe_sdk._text.messages import Message, flattened, with_empty_replies, with_one_system_message
from moe_sdk._text.settings import ChatSettings
from moe_sdk.ir import ChatFormat


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(
        self,
        file: Path,
        source: str | None,
        chat: ChatFormat,
        markup: Markup,
        named_tokens: Mapping[str, str],
    ) -> None:
        """Without `source`, `chat` must have a renderer."""
        self._file = file
        self._source = source or ""
        self._renderer = None if source else chat.renderer
        self._efforts = chat.efforts
        self._markup = markup
        self._tokenizer = markup.tokenizer
        self._named_tokens = named_tokens

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        """Compiled at first use, so that a broken template does not rule out raw sessions."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationBlocks],
        )
        # Jinja's own filter sorts keys and escapes HTML, and models were trained on neither.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        try:
            return environment.from_string(self._source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelFileError(f"{self._file}: the chat template is broken: {error}") from error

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
        """The markup that asks for the assistant's next message. Slow: call it off the loop."""
        tools = [self._shielded(tool.schema()) for tool in settings.tools]
        prepared, tools = self._markup.adapt(list(map(self._prepared, messages)), tools)
        try:
            text = self._render(prepared, tools, settings, now)
        except ValueError:
            mended = with_empty_replies(with_one_system_message(prepared))
            if mended == prepared:
                raise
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
            return self._template.render(
                self._named_tokens,
                messages=messages,
                add_generation_prompt=True,
                tools=tools or None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=now.strftime,
                **{name: value for name, value in switches.items() if value is not None},
            )
        except ModelFileError:
            raise
        except SecurityError as error:
            raise ModelFileError(f"{self._file}: the chat template is unsafe: {error}") from error
        except Exception as error:
            raise ValueError(f"the chat template rejected the messages: {error}") from error
