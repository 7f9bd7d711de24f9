"""What the built-in drafters may know of the reply that they draft for."""

from contextvars import ContextVar
from dataclasses import dataclass

from moe_sdk._loader.resources import LoadedModel
from moe_sdk._scheduler.request import DrawRules, Tenant


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    model: LoadedModel
    tenant: Tenant
    rules: DrawRules


# Not an argument, so that it reaches a built-in drafter through one of the application's own.
current_target: ContextVar[Target | None] = ContextVar("moe_sdk target", default=None)
