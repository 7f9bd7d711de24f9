"""Drafters and their steps, as users see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from moe_sdk._types.reply import Token


class Drafter(Protocol):
    """Guesses a reply's next tokens. A guess stands only if it is the token that would have been
    drawn anyway, so no drafter can change a reply, at any temperature."""

    async def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        """Up to `limit` ids to follow `tokens`, which is the whole sequence so far; or none.

        It runs in the task that reads the stream, and what it raises comes out there.
        """


@dataclass(frozen=True, kw_only=True, slots=True)
class Verification:
    """One speculative step."""

    proposed: tuple[int, ...]
    accepted: int
    """How many of the first of those were committed."""
    tokens: tuple[Token, ...]
    """The accepted ones and the model's next, ending early at a `finish_reason`."""
