"""A chat model for LangChain: `ChatMoe("owner/repo")`."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal, cast

try:
    from langchain_core import exceptions
except ModuleNotFoundError as error:
    raise ImportError("install moe-sdk with its extra `langchain`") from error

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import ToolCallChunk, tool_call_chunk
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, Generation
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SkipValidation

import moe_sdk
from moe_sdk._guidance.formats import checked_format
from moe_sdk._text.messages import is_system
from moe_sdk._types.reply import ToolCallDelta
from moe_sdk.integrations._completion import (
    ChatRequest,
    Completion,
    Json,
    assistant_message,
    tool_call,
    with_instructions,
)
from moe_sdk.integrations._host import LOAD_KEYWORDS, Host, ModelOrSource

__all__ = ["ChatMoe"]

_PROVIDER = "moe-sdk"
_SAMPLING = tuple(field.name for field in dataclasses.fields(moe_sdk.Sampling))
_SETTINGS = (*_SAMPLING, "max_tokens", "stop", "reasoning", "max_reasoning_tokens")
_CALL_KEYWORDS = {*_SETTINGS, "tools", "tool_choice", "parallel_tool_calls", "response_format"}
# LangChain hands these keywords of its own on to the model on some paths.
_PASSED_ON = {"stream", "ls_structured_output_format", "structured_output_format"}
_CONTEXT = "max_input_tokens"
_OUTPUTS = "moe_output_tools"
# With content in blocks, LangChain numbers text and reasoning from 0, and would merge a call into
# the block that has its index.
_PAST_ALL_BLOCKS = 2**30


class _ContextOverflowError(moe_sdk.ContextOverflowError, exceptions.ContextOverflowError):
    """LangChain's middleware shortens the history when it meets LangChain's error."""


class _Profile(dict[str, Any]):
    """Loads the model when its context's length is asked for, since memory decides that."""

    def __init__(self, host: Host, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self._host = host

    def __missing__(self, key: str) -> int:
        if key != _CONTEXT:
            raise KeyError(key)
        self[key] = length = self._host.model_now().plan.context_length
        return length

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key == _CONTEXT else super().get(key, default)


class ChatMoe(BaseChatModel):
    """A local chat model.

    `model` is a loaded `moe_sdk.Model`, given on its own event loop. Or it is a source, which is
    loaded with the keywords of `moe_sdk.load` at the first call, on a thread of its own. Each
    setting can also be given to a call or to `bind`. Cancelling a call drops its work.
    """

    model_config = ConfigDict(extra="forbid")

    model: SkipValidation[Any] = Field(frozen=True)
    load_options: Json = Field(default_factory=dict, frozen=True)
    """The keywords of `moe_sdk.load` that were given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    stop: list[str] | str | None = None
    reasoning: bool | str | None = None
    max_reasoning_tokens: int | None = None
    streaming: bool | None = None
    """True makes `invoke` report each token to the callbacks."""

    _host: Host = PrivateAttr()
    _instance: str = PrivateAttr(default_factory=lambda: uuid.uuid4().hex)

    def __init__(self, model: ModelOrSource, **keywords: Any) -> None:
        options = dict(keywords.pop("load_options", {}))
        options |= {name: keywords.pop(name) for name in LOAD_KEYWORDS & keywords.keys()}
        super().__init__(**{"model": model, "load_options": options, **keywords})
        _sampling(self._settings())  # raises for a wrong setting
        self._host = Host(model, options)
        loaded = self._host.loaded
        length = options.get("context_length") if loaded is None else loaded.plan.context_length
        profile = {_CONTEXT: length} if length else {}
        self.profile = cast("ModelProfile", _Profile(self._host, profile | (self.profile or {})))

    @property
    def model_name(self) -> str:
        return self._host.name

    @property
    def _llm_type(self) -> str:
        return _PROVIDER

    @property
    def _identifying_params(self) -> Json:
        """The key of LangChain's cache."""
        options = {key: value for key, value in self.load_options.items() if key != "on_progress"}
        if isinstance(self.model, moe_sdk.Model | moe_sdk.sync.Model):
            options["instance"] = self._instance  # a Model's name is only its family
        return {"model_name": self.model_name, **options, **self._settings()}

    def _resolve_model_profile(self) -> ModelProfile:
        return ModelProfile(text_inputs=True, text_outputs=True, structured_output=True)

    def get_token_ids(self, text: str) -> list[int]:
        if self.custom_get_token_ids is not None:
            return self.custom_get_token_ids(text)
        return self._host.model_now()._loaded.assets.require_tokenizer()._encode(text).tolist()

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """The tokens of the prompt that a call would have, with its template and tools."""
        schemas = [convert_to_openai_tool(tool) for tool in tools or ()]
        chat = self._request(list(messages), None, {}).messages
        try:
            return self._host.count_tokens(chat, schemas, self.reasoning)
        except ValueError:
            # Trimming counts pieces of a chat, and many templates refuse one without a user.
            pieces = [each if is_system(each) else _as_user(each) for each in chat]
            users = pieces if any(not is_system(each) for each in chat) else [*pieces, _as_user({})]
            return self._host.count_tokens(users, schemas, self.reasoning)

    def _settings(self) -> Json:
        return {name: value for name in _SETTINGS if (value := getattr(self, name)) is not None}

    def _request(
        self, messages: list[BaseMessage], stop: list[str] | None, keywords: Mapping[str, Any]
    ) -> ChatRequest:
        if unknown := sorted(keywords.keys() - _CALL_KEYWORDS - _PASSED_ON - {_OUTPUTS}):
            raise TypeError(f"unknown keywords {unknown}; a call takes {sorted(_CALL_KEYWORDS)}")
        given = {**self._settings(), **keywords}
        response_format = given.get("response_format")
        chat = [_chat_message(message) for message in messages]
        return ChatRequest(
            messages=with_instructions(chat, _schema_instructions(response_format)),
            tools=given.get("tools") or (),
            reasoning=given.get("reasoning"),
            parallel_tool_calls=given.get("parallel_tool_calls") is not False,
            tool_choice=given.get("tool_choice"),
            response_format=response_format,
            max_tokens=given.get("max_tokens"),
            max_reasoning_tokens=given.get("max_reasoning_tokens"),
            stop=given.get("stop") if stop is None else stop,
            sampling=_sampling(given),
            output_tools=() if given.get("parallel_tool_calls") else given.get(_OUTPUTS, ()),
        )

    @contextlib.contextmanager
    def _completing(self, request: ChatRequest) -> Iterator[Completion]:
        try:
            with Completion(self._host, request) as completion:
                yield completion
        except moe_sdk.ContextOverflowError as error:
            raise _ContextOverflowError(
                str(error), tokens=error.tokens, limit=error.limit
            ) from error

    # LangChain reports the chunks of `_stream` and `_astream` to the callbacks by itself.

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with self._completing(self._request(messages, stop, kwargs)) as completion:
            chunker = _Chunker(completion, self.model_name, as_blocks=self.output_version == "v1")
            yield from filter(None, map(chunker.chunk, completion))
        yield chunker.last()

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        with self._completing(self._request(messages, stop, kwargs)) as completion:
            chunker = _Chunker(completion, self.model_name, as_blocks=self.output_version == "v1")
            async for token in completion:
                if chunk := chunker.chunk(token):
                    yield chunk
        yield chunker.last()

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **kwargs))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, **kwargs))

    def bind_tools(
        self,
        tools: Sequence[Json | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Json | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is "auto", "none", a tool's name, or "any", "required" or True for some
        tool. A forced call always follows its schema, and with `strict` every call does."""
        schemas = [convert_to_openai_tool(tool, strict=strict or None) for tool in tools]
        if others := [each.get("type") for each in schemas if each.get("type") != "function"]:
            raise ValueError(f"only function tools can be bound, not a provider's own: {others}")
        if tool_choice is True or tool_choice == "any":
            tool_choice = "required"
        if tool_choice:
            kwargs["tool_choice"] = tool_choice
        # An agent takes its structured response through a tool that has nothing to run.
        structured = (each for each in tools if isinstance(each, StructuredTool))
        if outputs := [each.name for each in structured if not (each.func or each.coroutine)]:
            kwargs[_OUTPUTS] = outputs
        return self.bind(tools=schemas, **kwargs)

    def with_structured_output(
        self,
        schema: Json | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Json | BaseModel]:
        """Gives an instance of a Pydantic class, and else a dict. The first two methods always
        enforce the schema, and `strict` changes nothing; "json_mode" enforces only JSON."""
        if kwargs:
            raise TypeError(f"unknown keywords {sorted(kwargs)}")
        if method not in ("json_schema", "function_calling", "json_mode"):
            raise ValueError(
                f"method must be 'json_schema', 'function_calling' or 'json_mode', not {method!r}"
            )
        response_format: Json = {"type": "json_object"}
        if method != "json_mode":
            if schema is None:
                raise ValueError(f"method={method!r} needs a schema")
            if method == "function_calling":
                return super().with_structured_output(schema, include_raw=include_raw)
            response_format = _schema_format(schema)
        model = self.bind(
            response_format=response_format,
            ls_structured_output_format={"kwargs": {"method": method}, "schema": schema},
        )
        return _parsed(model, schema, include_raw=include_raw)

    def close(self) -> None:
        """Refuses further calls, and frees a model that was loaded from a source unless another
        object shares it. A `moe_sdk.Model` that was passed in stays open."""
        self._host.close()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop. Cancelled, it still closes."""
        await self._host.aclose()


def _sampling(settings: Mapping[str, Any]) -> moe_sdk.Sampling:
    return moe_sdk.Sampling(**{name: settings.get(name) for name in _SAMPLING})


def _chat_message(message: BaseMessage) -> Json:
    if isinstance(message, AIMessage):
        return _assistant(message)
    blocks = [message.content] if isinstance(message.content, str) else message.content
    content = "\n".join(map(_text, blocks))
    if isinstance(message, HumanMessage):
        return {"role": "user", "content": content}
    if isinstance(message, SystemMessage):
        return {"role": "system", "content": content}
    if isinstance(message, ToolMessage):
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
    if isinstance(message, ChatMessage):
        return {"role": message.role, "content": content}
    raise TypeError(f"a {type(message).__name__} cannot be sent to this model")


def _as_user(message: Json) -> Json:
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return {"role": "user", "content": "\n".join([message.get("content") or "", *calls])}


def _text(block: str | Mapping[str, Any]) -> str:
    if isinstance(block, str):
        return block
    if block.get("type") in ("text", "text-plain") and isinstance(block.get("text"), str):
        return str(block["text"])
    raise ValueError(f"this model reads only text, and was given a {block.get('type')!r} block")


def _assistant(message: AIMessage) -> Json:
    """What only another provider understands, such as the calls of its own tools, is left out."""
    reasoning = "".join(
        block.get("reasoning", "")
        for block in message.content_blocks
        if block["type"] == "reasoning"
    )
    texts = [block["text"] for block in message.content_blocks if block["type"] == "text"]
    calls = [
        tool_call(call["id"], call["name"], json.dumps(call["args"], ensure_ascii=False))
        for call in message.tool_calls
    ]
    calls += [
        tool_call(call["id"], call["name"] or "", call["args"] or "")
        for call in message.invalid_tool_calls
    ]
    return assistant_message("\n".join(texts), reasoning, calls)


class _Chunker:
    """Makes the chunks of one reply."""

    def __init__(self, completion: Completion, model_name: str, *, as_blocks: bool) -> None:
        self._completion = completion
        self._model_name = model_name
        self._first_index = _PAST_ALL_BLOCKS if as_blocks else 0
        self._indices: dict[str, int] = {}

    def _call_chunk(self, delta: ToolCallDelta) -> ToolCallChunk:
        """LangChain joins the names and ids of a call's chunks too."""
        name, call_id = (None, None) if delta.id in self._indices else (delta.name, delta.id)
        index = self._indices.setdefault(delta.id, self._first_index + len(self._indices))
        return tool_call_chunk(name=name, args=delta.arguments, id=call_id, index=index)

    def chunk(self, token: moe_sdk.Token) -> ChatGenerationChunk | None:
        if not (token.text or token.reasoning or token.tool_call_deltas):
            return None
        calls = list(map(self._call_chunk, token.tool_call_deltas))
        extra = {"reasoning_content": token.reasoning} if token.reasoning else {}
        return ChatGenerationChunk(
            message=AIMessageChunk(
                content=token.text, tool_call_chunks=calls, additional_kwargs=extra
            )
        )

    def last(self) -> ChatGenerationChunk:
        usage, reason = self._completion.usage, self._completion.finish_reason
        message = AIMessageChunk(
            content="",
            chunk_position="last",
            usage_metadata=UsageMetadata(
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.generated_tokens,
                total_tokens=usage.prompt_tokens + usage.generated_tokens,
                input_token_details={"cache_read": usage.cached_tokens},
            ),
            response_metadata={
                "finish_reason": "length" if reason == "context" else reason,
                "model_name": self._model_name,
                "model_provider": _PROVIDER,
            },
        )
        return ChatGenerationChunk(message=message)


def _schema_format(schema: Json | type) -> Json:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    elif isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]  # OpenAI's {"name": ..., "schema": ...}
    elif not isinstance(schema, dict) or {"function", "parameters", "input_schema"} & schema.keys():
        schema = convert_to_json_schema(schema)
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _schema_instructions(wanted: object) -> list[str]:
    """A grammar only forbids tokens, so the model is also told the schema of `response_format`."""
    schema = checked_format(wanted)
    is_any_object = isinstance(wanted, Mapping) and wanted.get("type") == "json_object"
    if is_any_object or not isinstance(schema, dict):
        return []
    return [f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"]


class _WholeJsonParser(JsonOutputParser):
    """LangChain's parser closes JSON that was cut short, which then passes for a whole answer."""

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        first = result[0]
        metadata = first.message.response_metadata if isinstance(first, ChatGeneration) else {}
        if metadata.get("finish_reason") == "length":
            try:
                json.loads(first.text)
            except ValueError:
                message = "the answer was cut short; raise max_tokens or context_length"
                raise exceptions.OutputParserException(message, llm_output=first.text) from None
        return super().parse_result(result, partial=partial)


class _WholePydanticParser(_WholeJsonParser, PydanticOutputParser[BaseModel]):
    pass


def _parsed(model: Runnable[Any, Any], schema: object, *, include_raw: bool) -> Runnable[Any, Any]:
    parser = _WholeJsonParser()
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        parser = _WholePydanticParser(pydantic_object=schema)
    if not include_raw:
        return model | parser
    succeeded = RunnablePassthrough.assign(
        parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
    )
    failed = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=model) | succeeded.with_fallbacks(
        [failed], exception_key="parsing_error"
    )
