"""Carries out an order on a model of this process, with a new session for each choice.

No session outlives its request: the model finds the prefix of a resent history by itself.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

import anyio

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk.drafting import PredictionDrafter
from moe_sdk.integrations.server._protocol import (
    Accepted,
    ApiError,
    Call,
    Emit,
    Finish,
    Json,
    Order,
    Piece,
    Usage,
    from_engine,
    invalid,
    unsupported,
)

_LARGE_BODY_BYTES = 256 << 10
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, moe_sdk.UnsupportedModelError) as error:
        raise ApiError(400, str(error), "invalid_value", param) from error


def _call(call: moe_sdk.ToolCall) -> Call:
    """An invalid call keeps its text, so that the client can tell the model what was wrong."""
    return Call(id=call.id, **call._in_message()["function"])


def _logprobs(
    tokenizer: moe_sdk.Tokenizer, silent: list[moe_sdk.Token], token: moe_sdk.Token
) -> list[Json]:
    """Of `token`, and of as many of the silent tokens before it as its text is made of."""

    def entry(token_id: int, logprob: float | None) -> Json:
        spelling = tokenizer._spelling(token_id)
        return {
            "token": spelling.decode(errors="replace"),
            "bytes": list(spelling),
            "logprob": max(logprob or 0.0, _LEAST_LOGPROB),
        }

    entries: list[Json] = []
    missing_bytes = len(token.text.encode())
    for each in (token, *reversed(silent)):
        if missing_bytes <= 0:
            break
        if spelled := len(tokenizer._visible_bytes(each.id)):
            best = [entry(*pair) for pair in each.top_logprobs]
            entries.append(entry(each.id, each.logprob) | {"top_logprobs": best})
            missing_bytes -= spelled
    return entries[::-1]


class _Choice:
    def __init__(self, model: moe_sdk.Model, order: Order, index: int) -> None:
        self._model = model
        self._order = order
        self._index = index
        self.prompt_tokens = 0
        self.reasoning_tokens = 0
        with _blaming("tools" if order.tools else None):
            try:
                self.session = model.session(tools=order.tools, reasoning=order.reasoning)
            except moe_sdk.UnsupportedModelError as error:  # which says where the files are
                raise unsupported("tools", "this model has no known way to call them") from error

    async def open(self, stack: AsyncExitStack, prediction: list[int]) -> None:
        order, sampling = self._order, self._order.sampling
        stack.callback(self.session.close)
        if sampling.seed is not None and self._index:
            sampling = dataclasses.replace(sampling, seed=(sampling.seed + self._index) % 2**64)
        with _blaming(order.messages_param):
            self.session.set_messages(order.messages)
        keywords: dict[str, Any] = {
            "max_tokens": order.max_tokens,
            "sampling": sampling,
            "stop": order.stop,
            "logprobs": order.logprobs,
            "response_format": order.response_format,
            "tool_choice": order.tool_choice,
            "max_reasoning_tokens": order.max_reasoning_tokens,
            "drafter": PredictionDrafter(prediction) if prediction else None,
        }
        try:
            with _blaming(None):
                self._stream = await stack.enter_async_context(self.session.stream(**keywords))
        except moe_sdk.ContextOverflowError as error:
            code = "context_length_exceeded"
            raise ApiError(400, str(error), code, order.messages_param) from error

    async def run(self, emit: Emit) -> None:
        tokenizer = self._model.tokenizer if self._order.logprobs is not None else None
        silent: list[moe_sdk.Token] = []  # markup, or the start of what a later token shows
        async for token in self._stream:
            self.prompt_tokens = self.prompt_tokens or token.position
            if not (token.text or token.reasoning or token.tool_calls or token.finish_reason):
                silent.append(token)
                continue
            if token.reasoning:
                self.reasoning_tokens += len(silent) + 1
            calls = token.tool_calls
            finish: Finish | None
            finish = "length" if token.finish_reason == "context" else token.finish_reason
            if calls and not self._order.parallel_tool_calls:
                calls, finish = calls[:1], "tool_calls"
            piece = Piece(
                choice=self._index,
                reasoning=token.reasoning,
                text=token.text,
                calls=tuple(map(_call, calls)),
                logprobs=_logprobs(tokenizer, silent, token) if tokenizer else [],
                finish=finish,
            )
            silent.clear()
            await emit(piece)
            if finish:
                break
        await self._stream.aclose()


def _usage(choices: list[_Choice]) -> Usage:
    stats = [choice.session.stats() for choice in choices]
    return Usage(
        prompt_tokens=choices[0].prompt_tokens,
        # What the choices took from each other was not cached before this request.
        cached_tokens=min(choices[0].prompt_tokens, *(each.reused_tokens for each in stats)),
        generated_tokens=sum(each.generated_tokens for each in stats),
        reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
        drafted_tokens=sum(each.drafted_tokens for each in stats),
        accepted_tokens=sum(each.accepted_tokens for each in stats),
    )


async def _open_choices(model: moe_sdk.Model, order: Order, stack: AsyncExitStack) -> list[_Choice]:
    size = model.plan.vocabulary_size
    if max(order.sampling.logit_bias or (), default=0) >= size:
        raise invalid("logit_bias", f"must have token ids below {size}")
    prediction = []
    if order.prediction and model.tokenizer:
        with _blaming("prediction"):
            prediction = await model.tokenizer.encode(order.prediction)
    choices = []
    for index in range(order.choices):
        choices.append(_Choice(model, order, index))
        await choices[-1].open(stack, prediction[: model.plan.context_length])
    return choices


class LocalBackend:
    def __init__(self, model: moe_sdk.Model | Callable[[], moe_sdk.Model | None]) -> None:
        self._model = model
        self._large_prompt = anyio.Lock()

    async def _open(self, order: Order, stack: AsyncExitStack) -> list[_Choice]:
        model = self._model if isinstance(self._model, moe_sdk.Model) else self._model()
        if model is None:
            raise ApiError(503, "the model is not loaded yet", "model_unavailable")
        if order.body_bytes < _LARGE_BODY_BYTES:
            return await _open_choices(model, order, stack)
        # Tokenizing can take 200 times a text's size in memory, so large ones take turns. A cancel
        # would not stop the thread that does it, and so must not end the turn.
        async with self._large_prompt:
            with anyio.CancelScope(shield=True):
                choices = await _open_choices(model, order, stack)
        return choices

    async def generate(self, order: Order, emit: Emit) -> Usage:
        try:
            async with AsyncExitStack() as stack:
                choices = await self._open(order, stack)
                await emit(Accepted())
                async with task_group() as tasks:
                    for choice in choices:
                        tasks.start_soon(choice.run, emit)
                return _usage(choices)
        except moe_sdk.MoeError as error:
            raise from_engine(error) from error
