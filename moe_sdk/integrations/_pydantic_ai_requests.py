"""pydantic-ai's messages and settings, as a request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelFeatureUnsupportedError, UserError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ToolChoice, ToolOrOutput
from pydantic_ai.tools import ToolDefinition

import moe_sdk
from moe_sdk._text.messages import Message
from moe_sdk.integrations._completion import Request
from moe_sdk.integrations._messages import assistant_message, with_instructions

_SAMPLING = ("temperature", "top_k", "top_p", "seed", "presence_penalty", "frequency_penalty")


def make_request(
    model_name: str,
    messages: Sequence[ai.ModelMessage],
    instructions: Sequence[str],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
) -> Request:
    chat: list[Message] = []
    for message in messages:
        if isinstance(message, ai.ModelRequest):
            chat += (_request_part(model_name, part) for part in message.parts)
        else:
            chat += _response(message)
    tools, tool_choice = _tools(settings.get("tool_choice"), parameters)
    return Request(
        messages=with_instructions(chat, instructions),
        tools=[_tool(tool) for tool in tools],
        reasoning=parameters.thinking,
        parallel_tool_calls=settings.get("parallel_tool_calls") is not False,
        options={
            "max_tokens": settings.get("max_tokens"),
            "max_reasoning_tokens": settings.get("moe_max_reasoning_tokens"),
            "stop": settings.get("stop_sequences"),
            "sampling": _sampling(settings),
            "tool_choice": tool_choice if tools else None,
            "response_format": _response_format(parameters),
        },
    )


def _sampling(settings: Mapping[str, Any]) -> moe_sdk.Sampling:
    biases = settings.get("logit_bias")
    return moe_sdk.Sampling(
        **{name: settings.get(name) for name in _SAMPLING},
        min_p=settings.get("moe_min_p"),
        repetition_penalty=settings.get("moe_repetition_penalty"),
        logit_bias={int(token): bias for token, bias in biases.items()} if biases else None,
    )


def _response_format(parameters: ModelRequestParameters) -> dict[str, Any] | None:
    if parameters.output_object is None:
        return None
    if parameters.output_mode == "prompted":
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"schema": parameters.output_object.json_schema}}


def _tools(
    choice: ToolChoice, parameters: ModelRequestParameters
) -> tuple[list[ToolDefinition], str | dict[str, Any]]:
    """The tools to show and the choice among them. Where it can, this shows them all, because
    they stand at the start of the prompt and a change there leaves no prefix to reuse."""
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


def _tool(tool: ToolDefinition) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters_json_schema,
    }


def _request_part(model_name: str, part: ai.ModelRequestPart) -> Message:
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


def _response(response: ai.ModelResponse) -> Iterator[Message]:
    """What only another provider understands, such as the calls of its own tools, is left out."""
    parts = response.parts
    text = "".join(part.content for part in parts if isinstance(part, ai.TextPart))
    reasoning = "".join(part.content for part in parts if isinstance(part, ai.ThinkingPart))
    calls = [
        (part.tool_call_id, part.tool_name, part.args_as_json_str())
        for part in parts
        if isinstance(part, ai.ToolCallPart)
    ]
    if text or reasoning or calls:
        yield assistant_message(text, reasoning, calls)
