"""Budgets that hold only a few sessions."""

from contextlib import asynccontextmanager

import moe_sdk

CONTEXT = 400


@asynccontextmanager
async def room_for(source, sessions, **options):
    """A model whose budget holds that many sessions of the whole context."""
    options = {"context_length": CONTEXT, "experts": "eager"} | options
    plan = await moe_sdk.inspect(source, **options)
    each = plan.state_bytes_per_session + CONTEXT * plan.state_bytes_per_token
    memory = plan.least_budget_bytes + int((sessions - 1) * each)
    async with moe_sdk.load(source, memory=memory, **options) as model:
        yield model
        assert model.stats().resident_bytes <= memory
