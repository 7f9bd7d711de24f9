"""The JSON of format 1, which holds all of a session except its tokens and its state.

Stored files depend on every key here. A later release may add keys, but not require them.
"""

import dataclasses
import math
from array import array
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast, get_args

import orjson

from moe_sdk._base import validate
from moe_sdk._base.json_values import object_from_json
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.history import Edit, History, text_of
from moe_sdk._conversation.reply_builder import Costs, Insert, ReplyBuilder, link_calls
from moe_sdk._conversation.reply_options import ReplyOptions, option_changes
from moe_sdk._guidance.formats import ToolChoice
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._text.assets import TextAssets
from moe_sdk._text.messages import (
    ChatSettings,
    checked_message,
    checked_reasoning,
    checked_variables,
)
from moe_sdk._text.reader import VisibleText
from moe_sdk._text.tools import Tool, checked_tools
from moe_sdk._types.reply import FinishReason, Token, ToolCall, ToolCallDelta
from moe_sdk._types.sampling import Sampling, checked_sampling

_Json = dict[str, Any]
# Early files of format 1 lack these keys.
_LATER_KEYWORDS = ("response_format", "tool_choice", "max_reasoning_tokens", "resumable")


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    history: History
    sampling: Sampling
    priority: int


def _float(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else repr(value)


def _sampling(sampling: Sampling) -> _Json:
    fields = {field.name: getattr(sampling, field.name) for field in dataclasses.fields(sampling)}
    if sampling.logit_bias is not None:
        fields["logit_bias"] = [(id_, _float(bias)) for id_, bias in sampling.logit_bias.items()]
    return {name: value for name, value in fields.items() if value is not None}


def _call(call: ToolCall) -> _Json:
    arguments = None if call.arguments is None else call._written
    return {"id": call.id, "name": call.name, "arguments": arguments, "raw": call.raw}


def _part(part: Token | Insert) -> _Json:
    fields: _Json = {
        "text": part.text,
        "reasoning": part.reasoning or None,
        "tool_calls": [_call(call) for call in part.tool_calls] or None,
    }
    if isinstance(part, Insert):
        fields["span"] = (part.first_position, part.end_position)
    else:
        fields |= {
            "id": part.id,
            "position": part.position,
            "logprob": _float(part.logprob),
            "top_logprobs": [(id_, _float(logprob)) for id_, logprob in part.top_logprobs] or None,
            "deltas": part.tool_call_deltas or None,
            "drafted": part.drafted or None,
            "finish_reason": part.finish_reason,
        }
    return {name: value for name, value in fields.items() if value is not None}


def _tools(tools: tuple[Tool, ...]) -> list[_Json]:
    return [tool.schema() for tool in tools]


def _choice(choice: ToolChoice | None) -> _Json | str | None:
    if choice is None:
        return None
    return choice.mode if choice.name is None else {"name": choice.name}


def _reply(reply: ReplyBuilder | None) -> _Json | None:
    if reply is None:
        return None
    options, visible = reply.options, reply.visible
    return {
        "starts_message": reply.starts_message,
        "first_position": reply.first_position,
        "parts": [_part(part) for part in reply.parts],
        "held": visible.held,
        "pending": reply.reader.pending.hex(),
        "met_stop_string": visible.stopped,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "tokens_left": reply.tokens_left,
        "max_tokens": options.max_tokens,
        "sampling": _sampling(options.sampling),
        "stop": [*options.stop_strings, *sorted(options.stop_tokens)],
        "ignore_eos": options.ignore_eos,
        "resumable": options.resumable,
        "logprobs": options.logprobs,
        "tools": _tools(reply.tools),
        "response_format": options.response_format,
        "tool_choice": _choice(options.tool_choice),
        "max_reasoning_tokens": options.max_reasoning_tokens,
        "costs": reply.costs,
    }


def _edit(assets: TextAssets, edit: Edit) -> _Json:
    piece = edit.appended
    return {
        "is_chat": edit.is_chat,
        "reply": _reply(edit.reply),
        "messages": edit.messages,
        "replaces_messages": edit.replaces_messages,
        "appended": piece.tolist() if isinstance(piece, array) else piece,
        "text": text_of(assets, piece) if isinstance(piece, array) and assets.tokenizer else None,
    }


def encode(record: Record) -> bytes:
    history, assets = record.history, record.history.assets
    has_raw_text = history.is_chat is False and assets.tokenizer is not None
    return orjson.dumps(
        {
            "sampling": _sampling(record.sampling),
            "priority": record.priority,
            "tools": _tools(history.settings.tools),
            "reasoning": history.settings.reasoning,
            "rendered_reasoning": history.accepted_settings.reasoning,
            "now": history.now.isoformat(),
            "is_chat": history.accepted_as_chat,
            "messages": history.accepted_messages,
            "preamble_length": history.preamble_length,
            "reply": _reply(history.accepted_reply),
            "earlier_reply": _reply(history.earlier_reply),
            "edits": [_edit(assets, edit) for edit in history.edits],
            "template_variables": history.settings.variables,
            "rendered_variables": history.accepted_settings.variables,
            "drops_oldest": history.drops_oldest,
            "cut": history.cut,
            "text_digest": assets.digest(is_chat=bool(history.is_chat)),
            "raw_text": text_of(assets, history.tokens) if has_raw_text else None,
        }
    )


def _count(value: object) -> int:
    return validate.integer("a count", value, 0, 2**63)


def _reason(value: object) -> FinishReason | None:
    if value is None:
        return None
    return cast(FinishReason, validate.choice("finish_reason", value, get_args(FinishReason)))


def _read_call(fields: _Json) -> ToolCall:
    texts = {name: validate.text(name, fields[name]) for name in ("id", "name", "raw")}
    written = fields["arguments"]
    return ToolCall(arguments=None if written is None else object_from_json(written), **texts)


def _read_delta(fields: _Json) -> ToolCallDelta:
    texts = {name: validate.text(name, fields[name]) for name in ("id", "name", "arguments")}
    return ToolCallDelta(index=_count(fields["index"]), **texts)


class _Reader:
    """Checks values as if an application had given them."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._vocabulary_size = model.plan.vocabulary_size

    def sampling(self, fields: _Json) -> Sampling:
        if "logit_bias" in fields:
            fields["logit_bias"] = {id_: float(bias) for id_, bias in fields["logit_bias"]}
        return checked_sampling(Sampling(**fields), self._vocabulary_size)

    def part(self, fields: _Json) -> Token | Insert:
        said: _Json = {
            "text": validate.text("text", fields["text"]),
            "reasoning": validate.text("reasoning", fields.get("reasoning", "")),
            "tool_calls": tuple(map(_read_call, fields.get("tool_calls", ()))),
        }
        if "span" in fields:
            first, end = map(_count, fields["span"])
            return Insert(first_position=first, end_position=end, **said)
        return Token(
            id=validate.integer("id", fields["id"], 0, self._vocabulary_size - 1),
            position=_count(fields["position"]),
            logprob=float(fields["logprob"]) if "logprob" in fields else None,
            top_logprobs=tuple(
                (_count(id_), float(logprob)) for id_, logprob in fields.get("top_logprobs", ())
            ),
            tool_call_deltas=tuple(map(_read_delta, fields.get("deltas", ()))),
            drafted=bool(fields.get("drafted")),
            finish_reason=_reason(fields.get("finish_reason")),
            **said,
        )

    def reply(self, fields: _Json, tokens: "TokenArray | None" = None) -> ReplyBuilder:
        """Only a reply that is given the session's `tokens` can be resumed."""
        keywords = {name: fields[name] for name in ("max_tokens", "stop", "ignore_eos", "logprobs")}
        keywords |= {name: fields.get(name) for name in _LATER_KEYWORDS}
        keywords["sampling"] = self.sampling(fields["sampling"])
        reply = ReplyBuilder(
            assets=self._model.assets,
            starts_message=bool(fields["starts_message"]),
            first_position=validate.integer("first_position", fields["first_position"], 0),
            tools=checked_tools(fields.get("tools")),
            finish_reason=_reason(fields["finish_reason"]),
            seed=Sampling(seed=fields["seed"]).seed,
            tokens_left=None if fields["tokens_left"] is None else _count(fields["tokens_left"]),
            options=ReplyOptions(**option_changes(self._model, **keywords)),
        )
        costs = fields.get("costs", {})
        reply.costs = Costs(
            **{name: _count(costs.get(name, 0)) for name in ("cached_tokens", "later_tokens")},
            first_token_seconds=float(costs.get("first_token_seconds", 0)),
            later_seconds=float(costs.get("later_seconds", 0)),
        )
        parts = [self.part(part) for part in fields["parts"]]
        if tokens is None:
            reply.parts = parts
        else:
            reply.begin(tokens, reply.first_position)
            reply.replay(parts, tokens)
        held = validate.text("held", fields["held"])
        reply.visible = VisibleText(held, stopped=bool(fields["met_stop_string"]))
        reply.reader.pending = bytes.fromhex(fields["pending"])
        link_calls(reply.tool_calls, reply.tools)
        return reply

    def edit(self, fields: _Json) -> Edit:
        piece = fields["appended"]
        if not isinstance(piece, str | None):
            piece = validate.token_ids("appended", piece, self._vocabulary_size)
        is_chat = bool(fields["is_chat"])
        return Edit(
            is_chat=is_chat,
            reply=None if fields["reply"] is None else self.reply(fields["reply"]),
            messages=[checked_message(message) for message in fields["messages"]],
            replaces_messages=bool(fields["replaces_messages"]),
            appended=piece,
            text=text_of(self._model.assets, piece) if is_chat and piece else "",
        )


def decode(model: LoadedModel, fields: _Json, tokens: TokenArray) -> Record:
    """Unsound content raises LookupError, TypeError or ValueError."""
    reader, earlier = _Reader(model), fields["earlier_reply"]
    tokens = validate.token_ids("tokens", tokens, model.plan.vocabulary_size)
    history = History(
        assets=model.assets,
        tokens=tokens,
        settings=ChatSettings(
            tools=checked_tools(fields.get("tools")),
            reasoning=checked_reasoning(fields.get("reasoning")),
            variables=checked_variables(fields.get("template_variables")),
        ),
        drops_oldest=bool(fields.get("drops_oldest")),
        cut=validate.integer("cut", fields.get("cut", 0), 0, max(len(fields["messages"]) - 1, 0)),
        now=datetime.fromisoformat(fields["now"]),
        accepted_as_chat=None if fields["is_chat"] is None else bool(fields["is_chat"]),
        accepted_messages=[checked_message(message) for message in fields["messages"]],
        preamble_length=validate.integer("preamble_length", fields["preamble_length"], 0),
        accepted_reply=reader.reply(fields["reply"], tokens),
        earlier_reply=None if earlier is None else reader.reply(earlier),
        edits=[reader.edit(edit) for edit in fields["edits"]],
    )
    history.accepted_settings = ChatSettings(
        tools=history.accepted_reply.tools,
        reasoning=checked_reasoning(fields.get("rendered_reasoning")),
        variables=checked_variables(fields.get("rendered_variables")),
    )
    return Record(
        history=history,
        sampling=reader.sampling(fields["sampling"]),
        priority=validate.integer("priority", fields["priority"], -(2**31)),
    )
