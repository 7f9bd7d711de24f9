"""Renders a chat with the checkpoint's Jinja template, as transformers does.

A template is code from a download, so it runs in Jinja's sandbox.
"""

import functools
import itertools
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

from moe_sdk._arguments import TokenArray
from moe_sdk._errors import ModelFileError
from moe_sdk._text.messages import Message, flattened
from moe_sdk._text.tokenizer import Tokenizer


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _with_empty_replies(messages: Sequence[Message]) -> list[Message]:
    alternating = list(messages[:1])
    for previous, message in itertools.pairwise(messages):
        if previous["role"] == message["role"] == "user":
            alternating.append({"role": "assistant", "content": ""})
        alternating.append(message)
    return alternating


class ChatTemplate:
    def __init__(
        self, file: Path, source: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]
    ) -> None:
        self._file = file
        self._source = source
        self._tokenizer = tokenizer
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

    def encode(self, messages: Sequence[Message], now: datetime) -> TokenArray:
        """The prompt that asks for the assistant's next message. Slow: call it off the loop."""
        try:
            text = self._render(messages, now)
        except ValueError:
            # A reply that was cut before its first token leaves two user messages in a row.
            text = self._render(_with_empty_replies(messages), now)
        return self._tokenizer._encode_markup(text)

    def _render(self, messages: Sequence[Message], now: datetime) -> str:
        template = self._template
        try:
            return template.render(
                self._named_tokens,
                messages=[self._shielded(flattened(message)) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=now.strftime,
            )
        except SecurityError as error:
            raise ModelFileError(f"{self._file}: the chat template is unsafe: {error}") from error
        except Exception as error:
            raise ValueError(f"the chat template rejected the messages: {error}") from error
