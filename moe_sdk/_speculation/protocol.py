"""What a drafter is, and what the built-in ones may know of the reply that they draft for."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from moe_sdk._engine.job import DrawRules, Tenant
from moe_sdk._loaded import LoadedModel

if TYPE_CHECKING:
    from moe_sdk._reply import Token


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
    tokens: "tuple[Token, ...]"
    """The accepted ones and the model's next, ending early at a `finish_reason`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    model: LoadedModel
    tenant: Tenant
    rules: DrawRules


# Not an argument, so that it reaches a built-in drafter through one of the application's own.
current_target: ContextVar[Target | None] = ContextVar("moe_sdk target", default=None)
