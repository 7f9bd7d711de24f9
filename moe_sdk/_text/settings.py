"""What a chat's prompt depends on besides its messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

from moe_sdk._base import validate
from moe_sdk._text.tools import Tool

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Reasoning: TypeAlias = bool | Effort | None

_EFFORTS: tuple[str, ...] = get_args(Effort)


def checked_reasoning(reasoning: object) -> Reasoning:
    if isinstance(reasoning, bool | None):
        return reasoning
    return cast(Effort, validate.choice("a reasoning that is not a bool", reasoning, _EFFORTS))


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatSettings:
    tools: tuple[Tool, ...] = ()
    reasoning: Reasoning = None

    @property
    def thinking(self) -> bool | None:
        return None if self.reasoning is None else self.reasoning not in (False, "none")

    def effort(self, known: Sequence[str]) -> str | None:
        """The nearest of those that a template knows; of two, the higher."""
        if self.reasoning is None or self.reasoning is True:
            return None
        wanted = _EFFORTS.index(self.reasoning or "none")
        ranks = sorted((_EFFORTS.index(each) for each in known if each in _EFFORTS), reverse=True)
        return _EFFORTS[min(ranks, key=lambda rank: abs(rank - wanted))] if ranks else None
