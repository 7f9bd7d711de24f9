"""Steps and draft heads: the calls that run the network, and their structures."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import call, ffi, lib
from moe_sdk._native.engine import Engine, draw_of
from moe_sdk._native.protocol import (
    MOST_DRAFT_TOKENS,
    Draw,
    DrawRules,
    Entry,
    EventHandler,
    HeadEntries,
    HeadRequest,
    StepKind,
)
from moe_sdk._types.sampling import Sampling

_KINDS = {"once": lib.MOE_STEP_ONCE, "repeat": lib.MOE_STEP_REPEAT, "long": lib.MOE_STEP_LONG}
_OUTPUTS = {
    "logits": lib.MOE_OUTPUT_LOGITS,
    "hidden": lib.MOE_OUTPUT_HIDDEN,
    "logprob": lib.MOE_OUTPUT_LOGPROB,
}
_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(Sampling)]


def _sampling_fields(rules: DrawRules) -> dict[str, Any]:
    fields = {name: getattr(rules.sampling, name) for name in _SAMPLING_FIELDS}
    biases = list(fields.pop("logit_bias").items())
    return fields | {
        "seed": fields["seed"] % 2**64,
        "reply_position": rules.reply_position,
        "token_limit": rules.token_limit,
        "top_logprobs": -1 if rules.top_logprobs is None else rules.top_logprobs,
        "biases": ffi.new("moe_bias[]", biases),
        "bias_count": len(biases),
        "stop_tokens": ffi.new("int32_t[]", list(rules.stop_tokens)),
        "stop_count": len(rules.stop_tokens),
    }


def _entry_fields(entry: Entry, kept: list[Any]) -> dict[str, Any]:
    """`kept` gets the arrays that the sampling points to, which must live until the submit."""
    tokens = entry.tokens[:]
    tokens.extend(entry.drafts)
    fields = {
        "sequence": entry.sequence,
        "first_position": entry.first_position,
        "tokens": ffi.from_buffer("int32_t[]", tokens),
        "token_count": len(tokens),
        "draft_count": len(entry.drafts),
        "length_limit": entry.length_limit,
        "whole_length": entry.whole_length,
        "prompt_length": entry.prompt_length,
        "marks": entry.marks,
    }
    if entry.rules is not None:
        kept.append(_sampling_fields(entry.rules))
        fields["sampling"] = ffi.new("moe_sampling *", kept[-1])
        if entry.masks:
            fields["masks"] = ffi.from_buffer("uint32_t[]", b"".join(entry.masks))
    if (outputs := entry.outputs) is not None and len(rows := outputs.rows):
        fields |= {"logits": ffi.from_buffer("float[]", rows), "logit_rows": len(rows)}
        fields["output"] = _OUTPUTS[outputs.kind]
        if outputs.targets is not None:
            fields["targets"] = ffi.from_buffer("int32_t[]", outputs.targets)
    return fields


def draw(
    isa: str,
    logits: NDArray[np.float32],
    scores: NDArray[np.float32],
    rules: DrawRules,
    tokens: TokenArray,
    mask: bytearray | None,
) -> Draw:
    """The token after `tokens`, as a step would draw it if its logits were `scores`."""
    fields, drawn = _sampling_fields(rules), ffi.new("moe_event *")
    call(
        lib.moe_draw,
        isa.encode(),
        *(ffi.from_buffer("float[]", each) for each in (logits, scores)),
        ffi.new("moe_sampling *", fields),
        ffi.from_buffer("int32_t[]", tokens[:]),
        len(tokens),
        ffi.NULL if mask is None else ffi.from_buffer("uint32_t[]", mask),
        drawn,
    )
    return draw_of(drawn)


class Step:
    def __init__(
        self,
        engine: Engine,
        model: Any,
        kind: StepKind,
        entries: Sequence[Entry],
        on_event: EventHandler,
    ) -> None:
        kept: list[Any] = []
        fields = [_entry_fields(entry, kept) for entry in entries]
        arguments = (model, ffi.new("moe_entry[]", fields), len(fields), _KINDS[kind])
        self._handle = engine.start(on_event, lib.moe_step_submit, *arguments, makes="step")

    def set_limit(self, entry: int, length_limit: int) -> None:
        lib.moe_step_limit(self._handle, entry, length_limit)

    def set_weight(self, weight: float) -> None:
        lib.moe_step_weigh(self._handle, weight)

    def finish(self) -> None:
        lib.moe_step_finish(self._handle)


def _head_fields(sequence: object, request: HeadRequest) -> dict[str, Any]:
    fields = {
        "sequence": sequence,
        "length": len(request.tokens) - 1,
        "latest_token": request.tokens[-1],
        "count": min(request.count, MOST_DRAFT_TOKENS),
        "least_chance": request.least_chance,
        "sampling": _sampling_fields(request.rules),
    }
    if request.logits is not None:
        fields["logits"] = ffi.from_buffer("float[]", request.logits)
    return fields


def run_head(engine: Engine, model: Any, entries: HeadEntries, on_event: EventHandler) -> None:
    fields = [_head_fields(*entry) for entry in entries]
    engine.start(
        on_event, lib.moe_model_draft, model, ffi.new("moe_draft_request[]", fields), len(fields)
    )
