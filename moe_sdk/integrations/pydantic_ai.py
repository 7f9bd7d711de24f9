"""A model for pydantic-ai: `Agent(MoeModel("owner/repo"))`."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

try:
    from pydantic_ai import RunContext
except ModuleNotFoundError as error:
    raise ImportError("install moe-sdk with its extra `pydantic-ai`") from error

from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import FinishReason, ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    StreamedResponse,
    check_allow_model_requests,
)
from pydantic_ai.profiles import ModelProfile, ModelProfileSpec, merge_profile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

import moe_sdk
from moe_sdk.integrations._completion import Completion
from moe_sdk.integrations._hosts import Host, ModelOrSource
from moe_sdk.integrations._messages import arguments_text
from moe_sdk.integrations._pydantic_ai_requests import make_request

__all__ = ["MoeModel", "MoeModelSettings"]

_SYSTEM = "moe-sdk"
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    # A grammar only forbids tokens, so the model has to be told what is wanted too.
    native_output_requires_schema_in_instructions=True,
    supports_thinking=True,
    supports_image_input=False,
    supports_document_input=False,
    supports_audio_file_input=False,
    supports_video_input=False,
)
_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "context": "length",
    "tool_calls": "tool_call",
}


class MoeModelSettings(ModelSettings, total=False):
    """pydantic-ai's settings, and those of `Sampling` and `Session.stream` that it lacks."""

    moe_min_p: float
    moe_repetition_penalty: float
    moe_max_reasoning_tokens: int


class MoeModel(Model[None]):
    """A local model for an Agent.

    `model` is a loaded `moe_sdk.Model`, given on its own event loop. Or it is a source, which is
    loaded with the keywords of `moe_sdk.load` at the first request, on a thread of its own.
    Cancelling a request drops its work.
    """

    unsupported_settings = frozenset({"timeout", "extra_body"})

    def __init__(
        self,
        model: ModelOrSource,
        *,
        settings: ModelSettings | None = None,
        profile: ModelProfileSpec | None = None,
        **load_options: Any,
    ) -> None:
        self._host = Host(model, load_options)
        if callable(profile):
            adjust = profile
            profile = lambda default: adjust(merge_profile(default, _PROFILE))  # noqa: E731
        else:
            profile = merge_profile(_PROFILE, profile)
        super().__init__(settings=settings, profile=profile)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_name!r})"

    @property
    def model_name(self) -> str:
        return self._host.name

    @property
    def system(self) -> str:
        return _SYSTEM

    @property
    def context_window(self) -> int | None:
        loaded = self._host.loaded
        return super().context_window if loaded is None else loaded.plan.context_length

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._respond(messages, model_settings, model_request_parameters) as response:
            async for _ in response:
                pass
            return response.get()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        async with self._respond(messages, model_settings, model_request_parameters) as response:
            yield response

    @asynccontextmanager
    async def _respond(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AsyncGenerator[StreamedResponse]:
        check_allow_model_requests()
        settings, parameters = self.prepare_request(settings, parameters)
        parts = self._get_instruction_parts(messages, parameters) or []
        instructions = [part.content for part in parts]
        request = make_request(self.model_name, messages, instructions, settings or {}, parameters)
        with Completion(self._host, request) as completion:
            try:
                await completion.start()
            except moe_sdk.ContextOverflowError as error:
                raise ModelContextWindowExceededError(self.model_name, str(error)) from error
            keeps_guesses = (settings or {}).get("parallel_tool_calls") is True
            yield _Response(parameters, self.model_name, completion, keeps_guesses)

    def close(self) -> None:
        """Refuses further requests, and frees a model that was loaded from a source unless
        another object shares it. A `moe_sdk.Model` that was passed in stays open."""
        self._host.close()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop. Cancelled, it still closes."""
        await self._host.aclose()


@dataclass
class _Response(StreamedResponse):
    _model_name: str
    _completion: Completion
    _keeps_guesses: bool
    _awaits_results: bool = False
    _timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for token in self._completion:
            usage = self._completion.usage
            self._usage = RequestUsage(
                input_tokens=usage.input_tokens,
                cache_read_tokens=usage.cached_tokens,
                output_tokens=usage.output_tokens,
            )
            if reason := self._completion.finish_reason:
                self.finish_reason = _FINISH_REASONS[reason]
                self.provider_details = {"finish_reason": reason}
            for event in self._events(token):
                yield event

    def _events(self, token: moe_sdk.Token) -> Iterator[ModelResponseStreamEvent]:
        # With no id, a piece joins the latest part if that is of its kind.
        parts = self._parts_manager
        if token.reasoning:
            yield from parts.handle_thinking_delta(vendor_part_id=None, content=token.reasoning)
        if token.text:
            yield from parts.handle_text_delta(vendor_part_id=None, content=token.text)
        outputs = {tool.name for tool in self.model_request_parameters.output_tools}
        for call in token.tool_calls:
            # Small models call a tool and then, in the same reply, give output with a made-up
            # result of it. That would end the run, so it is left for the next turn.
            if call.name not in outputs:
                self._awaits_results = True
            elif self._awaits_results and not self._keeps_guesses:
                continue
            yield parts.handle_tool_call_part(
                vendor_part_id=None,
                tool_name=call.name,
                args=arguments_text(call),
                tool_call_id=call.id,
            )

    async def close_stream(self) -> None:
        self._completion.close()

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def provider_name(self) -> str:
        return _SYSTEM

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._timestamp
