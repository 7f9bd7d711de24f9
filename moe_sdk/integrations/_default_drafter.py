"""What the commands and the server draft with, unless they are told otherwise."""

import logging
from collections.abc import Sequence

import moe_sdk
from moe_sdk.drafting import HeadDrafter

_log = logging.getLogger(__name__)


class _Head:
    """Nobody chose this drafter, so a head that turns out to be damaged must cost no reply."""

    def __init__(self, model: moe_sdk.Model) -> None:
        self._drafter: HeadDrafter | None = HeadDrafter(model)

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        try:
            return await self._drafter.propose(tokens, limit) if self._drafter else []
        except (moe_sdk.NumericError, moe_sdk.ModelFileError) as error:
            _log.warning("the reply goes on without the model's draft head: %s", error)
            self._drafter = None
            return []


def default_drafter(model: moe_sdk.Model) -> moe_sdk.Drafter | None:
    return None if model.plan.draft_head is None else _Head(model)
