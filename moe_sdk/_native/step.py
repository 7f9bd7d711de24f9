"""Runs a model's draft head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.binding import ffi, lib
from moe_sdk._native.model import NativeModel
from moe_sdk._native.ticket import Ticket
from moe_sdk._scheduler.request import Draw, DrawRules
from moe_sdk._scheduler.sequence import Sequence
from moe_sdk._scheduler.batch import MOST_DRAFT_TOKENS, sampling_fields


@dataclass(frozen=True, kw_only=True, slots=True)
class HeadRequest:
    tokens: TokenArray
    count: int
    rules: DrawRules
    least_chance: float = 0
    logits: NDArray[np.float32] | None = None
    """Gets a row for each draft, so that a head can be compared with another implementation."""


async def draft(model: NativeModel, sequence: Sequence, request: HeadRequest) -> list[Draw]:
    """The sequence holds all of the tokens but the last. Each `logprob` is the head's chance."""
    draws: list[Draw] = []
    fields = {
        "length": len(request.tokens) - 1,
        "latest_token": request.tokens[-1],
        "count": min(request.count, MOST_DRAFT_TOKENS),
        "least_chance": request.least_chance,
        "sampling": sampling_fields(request.rules),
    }
    if request.logits is not None:
        fields["logits"] = ffi.from_buffer("float[]", request.logits)

    # The listener keeps the logits alive for the core, even if this call is cancelled.
    def on_draw(event: Any, _kept: object = fields) -> None:
        draws.append(Draw(event.chosen.token, event.chosen.logprob))

    arguments = (model.handle, sequence.handle, ffi.new("moe_draft_request *", fields))
    await Ticket.start(model.core, lib.moe_model_draft, *arguments, on_report=on_draw).wait()
    return draws
