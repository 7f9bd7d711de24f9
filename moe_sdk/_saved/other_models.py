"""Opens a saved history whose tokens are of no use: another model's, or too many for the context.

Whatever names a token is dropped from the record, and the rest is decoded as usual. It is slow:
call it off the loop.
"""

import contextlib
import dataclasses
import logging
from array import array
from pathlib import Path
from typing import Any

from moe_sdk._base.errors import ContextOverflowError, SnapshotError
from moe_sdk._base.json_values import Json
from moe_sdk._conversation.history import History, text_of
from moe_sdk._conversation.reply_builder import ReplyBuilder
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._saved.record import Record, decode

_log = logging.getLogger(__name__)


def has_same_tokens(model: LoadedModel, fields: Json) -> bool:
    """Whether this model would have made the record's tokens of its text."""
    is_chat = fields["edits"][-1]["is_chat"] if fields["edits"] else fields["is_chat"]
    if "text_digest" in fields:
        return bool(fields["text_digest"] == model.assets.digest(is_chat=bool(is_chat)))
    # An early file has no digest, and no text of a raw session but its latest reply's.
    drawn = [part for part in fields["reply"]["parts"] if "id" in part]
    if is_chat or model.assets.tokenizer is None or not (text := "".join(p["text"] for p in drawn)):
        return False
    spelled = text_of(model.assets, array("i", [part["id"] for part in drawn]))
    return spelled.startswith(text.replace("\ufffd", ""))


def _without_ids(reply: Json | None, *, takes_tools: bool) -> None:
    if reply is None:
        return
    said: Json = {
        key: "".join(each.get(key, "") for each in reply["parts"]) for key in ("text", "reasoning")
    }
    said["tool_calls"] = [call for each in reply["parts"] for call in each.get("tool_calls", ())]
    reply["parts"] = [said | {"span": (0, 0)}] if reply["parts"] else []
    reply["stop"] = [each for each in reply["stop"] if isinstance(each, str)]
    reply |= {"first_position": 0, "held": "", "pending": "", "met_stop_string": False}
    reply["sampling"].pop("logit_bias", None)
    if not takes_tools:
        reply |= {"tools": [], "tool_choice": None}


def _text(path: Path, text: Any) -> str:
    if text is None:
        raise SnapshotError(
            f"{path}: holds only the token ids of another vocabulary; restore it with its own "
            "model, and save it again"
        )
    return str(text)


def _tokenize(history: History, context_length: int) -> None:
    prompt = history.prompt(history.edit_count)
    history.accept(history.edit_count, prompt, prompt.tokenize(context_length))
    if (count := len(history.tokens)) >= context_length:
        raise ContextOverflowError(
            f"the history has {count} tokens, and the context holds {context_length}",
            tokens=count,
            limit=context_length,
        )


def _resumable(ended: History, context_length: int) -> History:
    """The history with its latest reply written in this model's tokens, to go on from there."""
    history, old, markup = ended.copy(), ended.accepted_reply, ended.assets.markup
    history.accepted_reply = ReplyBuilder(assets=history.assets, starts_message=False)
    history.add_messages([], replace=False)
    reply = history.reply
    reply.options, reply.tokens_left, reply.seed = old.options, old.tokens_left, old.seed
    _tokenize(history, context_length)
    if markup is not None and reply.opening is not None and (old.text or old.reasoning):
        start = markup.reply_start(reply.opening, old.reasoning, answers=bool(old.text))
        history.append(array("i", start))
        history.append(old.text)
        _tokenize(history, context_length)
        # As it was saved, whatever this model's parser would trim.
        reply.parts = [dataclasses.replace(reply.parts[0], text=old.text, reasoning=old.reasoning)]
    return history


def from_text(model: LoadedModel, path: Path, fields: Json) -> Record:
    assets, context_length = model.assets, model.plan.context_length
    edits, has_chat = fields["edits"], fields["is_chat"]
    if has_chat or any(edit["is_chat"] for edit in edits):
        assets.require_template()
    takes_tools = assets.markup is not None and assets.markup.takes_tools
    if fields.get("tools") and not takes_tools:
        _log.warning("%s: its tools are left out, since this model cannot call any", path)
        fields["tools"] = []
    fields["sampling"].pop("logit_bias", None)
    for reply in (fields["reply"], fields["earlier_reply"], *(edit["reply"] for edit in edits)):
        _without_ids(reply, takes_tools=takes_tools)
    for edit in edits:
        if isinstance(edit["appended"], list):
            edit["appended"] = _text(path, edit.get("text"))
    record = decode(model, fields | {"preamble_length": 0}, array("i"))
    history, reply = record.history, record.history.accepted_reply
    if has_chat is False:
        history.edits, edits = [], history.edits
        history.append(_text(path, fields.get("raw_text")))
        history.edits += edits
        _tokenize(history, context_length)
    elif has_chat and not reply.finished and not any(edit.reply for edit in history.edits):
        appended, history.edits = history.edits, []
        with contextlib.suppress(ContextOverflowError):
            if not reply.tool_calls:
                history = _resumable(history, context_length)
        if not history.tokens and reply.parts:  # it ends where it was cut
            reply.finish_reason = "context"
        elif not history.tokens:
            history.add_messages([], replace=False)
        for edit in appended:
            history.append(edit.appended or "")
    return dataclasses.replace(record, history=history)
