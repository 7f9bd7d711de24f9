"""Tokenizes a session's edits off the event loop, and accepts or rejects them.

Each function calls `check` after an await. That raises if another call has taken the session over.
"""

import contextlib
from collections.abc import Callable
from functools import partial

import anyio.lowlevel
import anyio.to_thread

from moe_sdk._base.errors import ContextOverflowError, MoeError
from moe_sdk._conversation.history import History, Prompt, Tokenized
from moe_sdk._conversation.overflow import system_messages
from moe_sdk._loader.resources import LoadedModel

# Tokenizing takes up to 200 times a text's memory.
_MOST_COUNTED_TOKENS = 1 << 20


def _wants_preamble(model: LoadedModel, history: History, prompt: Prompt) -> bool:
    """Only a checkpoint needs the system prompt's length, which costs a second rendering."""
    return bool(model.plan.checkpoint_tokens) and (
        not history.tokens
        or prompt.reply.tools != history.accepted_reply.tools
        or system_messages(prompt.messages) != system_messages(history.accepted_messages)
    )


async def _tokenize(
    model: LoadedModel, history: History, prompt: Prompt, check: Callable[[], None]
) -> Tokenized:
    context_length = model.plan.context_length
    try:
        if prompt.is_quick:
            await anyio.lowlevel.checkpoint()
            tokenized = prompt.tokenize(context_length)
        else:
            tokenize = partial(
                prompt.tokenize,
                context_length,
                find_preamble=_wants_preamble(model, history, prompt),
            )
            tokenized = await anyio.to_thread.run_sync(tokenize, abandon_on_cancel=True)
    except (MoeError, ValueError):
        check()
        raise
    check()
    tokens = tokenized.tokens
    if len(tokens) >= context_length:
        raise ContextOverflowError(
            f"the prompt has {len(tokens)} tokens, and a context of {context_length} must hold "
            "it and at least one token of the reply; shorten it, or load the model with a "
            f"larger context_length or memory{model.q8_remedy(len(tokens) + 1)}",
            tokens=len(tokens),
            limit=context_length,
        )
    if not tokens:
        raise ValueError("the prompt has no tokens")
    return tokenized


async def _refusal(
    model: LoadedModel, history: History, edit_count: int, check: Callable[[], None]
) -> Exception | None:
    """What is wrong with the first few edits on their own."""
    try:
        if edit_count:
            await _tokenize(model, history, history.prompt(edit_count), check)
    except (MoeError, ValueError) as error:
        return error
    return None


async def _reject_edits(model: LoadedModel, history: History, check: Callable[[], None]) -> None:
    """Removes the last edit or, if the others cannot stand without it either, all of them.

    A system message stays unless it is too long, though its template may want more after it.
    """
    kept = history.edit_count - 1
    if await _refusal(model, history, kept, check):
        kept = min(kept, history.system_edit_count)
        if isinstance(await _refusal(model, history, kept, check), ContextOverflowError):
            kept = 0
    history.keep_edits(kept)


async def _accept(
    model: LoadedModel, history: History, edit_count: int, check: Callable[[], None]
) -> None:
    prompt = history.prompt(edit_count)
    history.accept(edit_count, prompt, await _tokenize(model, history, prompt, check))


async def accept_edits(model: LoadedModel, history: History, check: Callable[[], None]) -> None:
    """Accepts all the edits, or else the first few that the others depend on."""
    if edit_count := history.edits_to_read_first:
        # The whole may stand where these do not, as when the template drops reasoning.
        with contextlib.suppress(MoeError, ValueError):
            return await _accept(model, history, edit_count, check)
    try:
        return await _accept(model, history, history.edit_count, check)
    except (MoeError, ValueError):
        await _reject_edits(model, history, check)
        raise


def count_tokens(history: History, context_length: int) -> int:
    """Uses the history up. It is slow: call it off the loop."""
    is_outdated = history.settings != history.accepted_settings or not history.tokens
    if history.is_chat and history.reply.finished and is_outdated:
        history.add_messages([], replace=False)
    while history.edit_count:
        prompt = history.prompt(count := history.edits_to_read_first or history.edit_count)
        history.accept(count, prompt, prompt.tokenize(context_length, limit=_MOST_COUNTED_TOKENS))
    return len(history.tokens)
