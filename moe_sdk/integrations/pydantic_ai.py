"""A model for pydantic-ai: `Agent(MoeModel("owner/repo"))`."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

try:
    from pydantic_ai import RunContext
except ModuleNotFoundError as error:
    raise ImportError("install moe-sdk with its extra `pydantic-ai`") from error

from pydantic_ai import messages as ai
from pydantic_ai.exceptions import (
    ModelContextWindowExceededError,
    ModelFeatureUnsupportedError,
    UserError,
)
from pydantic_ai.models import (
    Model,
    ModelRequestParameters,
    StreamedResponse,
    check_allow_model_requests,
)
from pydantic_ai.profiles import ModelProfile, ModelProfileSpec, merge_profile
from pydantic_ai.settings import ModelSettings, ToolChoice, ToolOrOutput
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

import moe_sdk
from moe_sdk._base.validate import Sealed
from moe_sdk.integrations._completion import (
    ChatRequest,
    Completion,
    Json,
    assistant_message,
    tool_call,
    with_instructions,
)
from moe_sdk.integrations._host import Host, ModelOrSource

__all__ = ["MoeModel", "MoeModelSettings"]

_SYSTEM = "moe-sdk"
_SAMPLING = ("temperature", "top_k", "top_p", "seed", "presence_penalty", "frequency_penalty")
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
_FINISH_REASONS: dict[str, ai.FinishReason] = {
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


class MoeModel(Sealed, Model[None]):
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

    def _chat_request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> tuple[ChatRequest, ModelRequestParameters]:
        check_allow_model_requests()
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        parts = self._get_instruction_parts(messages, parameters) or []
        instructions = [part.content for part in parts]
        request = _request(self.model_name, messages, instructions, settings or {}, parameters)
        return request, parameters

    async def count_tokens(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        request, _ = self._chat_request(messages, model_settings, model_request_parameters)

        async def count() -> int:
            return await request.session(await self._host.model()).count_tokens()

        return RequestUsage(input_tokens=await self._host.loop().acall(count))

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        async with self.request_stream(messages, model_settings, model_request_parameters) as reply:
            async for _ in reply:
                pass
            return reply.get()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        request, parameters = self._chat_request(messages, model_settings, model_request_parameters)
        with Completion(self._host, request) as completion:
            try:
                await completion.start()
            except moe_sdk.ContextOverflowError as error:
                raise ModelContextWindowExceededError(self.model_name, str(error)) from error
            yield _Response(parameters, self.model_name, completion)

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
    _begun: set[str] = field(default_factory=set)
    _timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
        async for token in self._completion:
            usage = self._completion.usage
            self._usage = RequestUsage(
                input_tokens=usage.prompt_tokens,
                cache_read_tokens=usage.cached_tokens,
                output_tokens=usage.generated_tokens,
            )
            if reason := self._completion.finish_reason:
                self.finish_reason = _FINISH_REASONS[reason]
                self.provider_details = {"finish_reason": reason}
            for event in self._events(token):
                yield event

    def _events(self, token: moe_sdk.Token) -> Iterator[ai.ModelResponseStreamEvent]:
        # With no id, a piece joins the latest part if that is of its kind.
        parts = self._parts_manager
        if token.reasoning:
            yield from parts.handle_thinking_delta(vendor_part_id=None, content=token.reasoning)
        if token.text:
            yield from parts.handle_text_delta(vendor_part_id=None, content=token.text)
        for delta in token.tool_call_deltas:
            if delta.id not in self._begun:
                self._begun.add(delta.id)
                yield parts.handle_tool_call_part(
                    vendor_part_id=delta.id,
                    tool_name=delta.name,
                    args=delta.arguments,
                    tool_call_id=delta.id,
                )
            elif event := parts.handle_tool_call_delta(
                vendor_part_id=delta.id, args=delta.arguments
            ):
                yield event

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


def _request(
    model_name: str,
    messages: Sequence[ai.ModelMessage],
    instructions: Sequence[str],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
) -> ChatRequest:
    chat: list[Json] = []
    for message in messages:
        if isinstance(message, ai.ModelRequest):
            chat += (_request_part(model_name, part) for part in message.parts)
        else:
            chat += _response(message)
    tools, tool_choice = _tools(settings.get("tool_choice"), parameters)
    outputs = [tool.name for tool in parameters.output_tools]
    return ChatRequest(
        messages=with_instructions(chat, instructions),
        tools=[_tool(tool) for tool in tools],
        reasoning=parameters.thinking,
        parallel_tool_calls=settings.get("parallel_tool_calls") is not False,
        tool_choice=tool_choice if tools else None,
        response_format=_response_format(parameters),
        max_tokens=settings.get("max_tokens"),
        max_reasoning_tokens=settings.get("moe_max_reasoning_tokens"),
        stop=settings.get("stop_sequences"),
        sampling=_sampling(settings),
        output_tools=[] if settings.get("parallel_tool_calls") is True else outputs,
    )


def _sampling(settings: Mapping[str, Any]) -> moe_sdk.Sampling:
    biases = settings.get("logit_bias")
    return moe_sdk.Sampling(
        **{name: settings.get(name) for name in _SAMPLING},
        min_p=settings.get("moe_min_p"),
        repetition_penalty=settings.get("moe_repetition_penalty"),
        logit_bias={int(token): bias for token, bias in biases.items()} if biases else None,
    )


def _response_format(parameters: ModelRequestParameters) -> Json | None:
    if parameters.output_object is None:
        return None
    if parameters.output_mode == "prompted":
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"schema": parameters.output_object.json_schema}}


def _tools(
    choice: ToolChoice, parameters: ModelRequestParameters
) -> tuple[list[ToolDefinition], str | Json]:
    """The tools to show and the choice among them. All tools are shown where possible, because
    they open the prompt, and a change there leaves no prefix to reuse."""
    declared = parameters.declared_tool_defs
    outputs = {tool.name for tool in parameters.output_tools}
    required = not parameters.allow_text_output
    if choice is None or choice == "auto":
        names = set(declared)
    elif choice == "none" or choice == []:
        names = outputs
    elif choice == "required":
        names, required = set(declared), True
    elif isinstance(choice, ToolOrOutput):
        names = outputs | set(choice.function_tools)
    elif isinstance(choice, list):
        names, required = set(choice), True
    else:
        raise UserError(f"tool_choice cannot be {choice!r}")

    allowed = [tool for name, tool in declared.items() if name in names]
    if not allowed and (required or names):
        raise UserError(f"tool_choice={choice!r} leaves no tool to call among {list(declared)}")
    if not allowed:
        return list(declared.values()), "none"
    if required and len(allowed) == 1:
        return list(declared.values()), {"type": "function", "function": {"name": allowed[0].name}}
    return allowed, "required" if required else "auto"


def _tool(tool: ToolDefinition) -> Json:
    return {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters_json_schema,
    } | ({"strict": True} if tool.strict else {})


def _request_part(model_name: str, part: ai.ModelRequestPart) -> Json:
    if isinstance(part, ai.SystemPromptPart):
        return {"role": "system", "content": part.content}
    if isinstance(part, ai.UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        texts = (_text(model_name, item) for item in items if not isinstance(item, ai.CachePoint))
        return {"role": "user", "content": "\n".join(texts)}
    if isinstance(part, ai.ToolReturnPart):
        result, files = part.model_response_str_and_user_content()
        content = "\n".join([result, *(_text(model_name, file) for file in files)])
        return {"role": "tool", "tool_call_id": part.tool_call_id, "content": content}
    if isinstance(part, ai.CompactionPart) and part.content:
        return {"role": "user", "content": f"A summary of the conversation so far:\n{part.content}"}
    raise UserError(
        f"{model_name} cannot be sent a {type(part).__name__}; "
        "pass the history through `model.prepare_messages()` first, as an Agent does"
    )


def _text(model_name: str, item: ai.UserContent) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, ai.TextContent):
        return item.content
    kind = type(item).__name__
    if isinstance(item, ai.BinaryContent):
        kind += f" of type {item.media_type}"
    raise ModelFeatureUnsupportedError(
        model_name, _feature(item), f"{model_name} reads only text, and was given {kind}"
    )


def _feature(item: ai.UserContent) -> str:
    match item:
        case ai.ImageUrl() | ai.BinaryContent(is_image=True):
            return "image_input"
        case ai.AudioUrl() | ai.BinaryContent(is_audio=True):
            return "audio_input"
        case ai.VideoUrl() | ai.BinaryContent(is_video=True):
            return "video_input"
        case ai.UploadedFile():
            return "uploaded_file_input"
    return "document_input"


def _response(response: ai.ModelResponse) -> Iterator[Json]:
    """What only another provider understands, such as the calls of its own tools, is left out."""
    parts = response.parts
    text = "\n".join(part.content for part in parts if isinstance(part, ai.TextPart))
    reasoning = "".join(part.content for part in parts if isinstance(part, ai.ThinkingPart))
    calls = [
        tool_call(part.tool_call_id, part.tool_name, part.args_as_json_str())
        for part in parts
        if isinstance(part, ai.ToolCallPart)
    ]
    if text or reasoning or calls:
        yield assistant_message(text, reasoning, calls)
