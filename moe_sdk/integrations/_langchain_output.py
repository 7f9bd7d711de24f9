"""Structured output for LangChain: asking for a schema, and parsing the answer."""

import json
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema
from pydantic import BaseModel

from moe_sdk._guidance.formats import checked_format


def response_format(schema: dict[str, Any] | type) -> dict[str, Any]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    elif isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]  # OpenAI's {"name": ..., "schema": ...}
    elif not isinstance(schema, dict) or {"function", "parameters", "input_schema"} & schema.keys():
        schema = convert_to_json_schema(schema)
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def instructions(wanted: object) -> list[str]:
    """For a `response_format`. A grammar only forbids tokens, so the model has to be told too."""
    schema = checked_format(wanted)
    is_any_object = isinstance(wanted, Mapping) and wanted.get("type") == "json_object"
    if is_any_object or not isinstance(schema, dict):
        return []
    return [f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"]


class _WholeJsonParser(JsonOutputParser):
    """LangChain's own closes JSON that was cut short, which then passes for the whole answer."""

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        first = result[0]
        metadata = first.message.response_metadata if isinstance(first, ChatGeneration) else {}
        if metadata.get("finish_reason") == "length" and not _is_json(first.text):
            raise OutputParserException(
                "the answer was cut short; raise max_tokens or context_length",
                llm_output=first.text,
            )
        return super().parse_result(result, partial=partial)


class _WholePydanticParser(_WholeJsonParser, PydanticOutputParser[BaseModel]):
    pass


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def parsed(model: Runnable[Any, Any], schema: object, *, include_raw: bool) -> Runnable[Any, Any]:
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
