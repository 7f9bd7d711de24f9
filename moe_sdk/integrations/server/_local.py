"""Generates the replies to a request on a model of this process, with a session for each choice."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager

import anyio
import anyio.lowlevel
import numpy as np

import moe_sdk
from moe_sdk._base.concurrency import task_group
from moe_sdk.drafting import PredictionDrafter
from moe_sdk.integrations._completion import Json, Usage, arguments_text
from moe_sdk.integrations._default_drafter import default_drafter
from moe_sdk.integrations.server._protocol import (
    Accepted,
    ApiError,
    ApiRequest,
    Call,
    Delta,
    Emit,
    invalid,
    unsupported,
)

_LARGE_BODY_BYTES = 256 << 10
_CHARACTERS_BEFORE_A_STOP = 16
_LEAST_LOGPROB = -9999.0  # JSON has no infinity

_logger = logging.getLogger(__name__)


@contextmanager
def _bad_request(param: str | None) -> Iterator[None]:
    """Turns the SDK's refusal of an argument into a 400 that names `param`."""
    try:
        yield
    except (ValueError, TypeError, moe_sdk.UnsupportedModelError) as error:
        raise ApiError(400, str(error), "invalid_value", param) from error


def _logprobs(
    tokenizer: moe_sdk.Tokenizer, silent: list[moe_sdk.Token], token: moe_sdk.Token
) -> list[Json]:
    """Entries for `token`, and for the earlier tokens without text whose bytes its text holds."""

    def entry(token_id: int, logprob: float | None) -> Json:
        spelling = tokenizer.token_bytes(token_id) or tokenizer.decode([token_id]).encode()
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
        if spelled := len(tokenizer.token_bytes(each.id)):
            best = [entry(*pair) for pair in each.top_logprobs]
            entries.append(entry(each.id, each.logprob) | {"top_logprobs": best})
            missing_bytes -= spelled
    return entries[::-1]


class _Choice:
    def __init__(self, model: moe_sdk.Model, request: ApiRequest, index: int) -> None:
        self._model = model
        self._request = request
        self._index = index
        self.prompt_tokens = 0
        self.reasoning_tokens = 0
        self._open_call = -1
        try:
            self.session = request.empty_session(model)
        except moe_sdk.UnsupportedModelError as error:  # its message has the model's path
            if not request.tools:
                raise ApiError(400, "this model can only embed", "invalid_value") from error
            raise unsupported("tools", "this model has no known way to call them") from error
        except (TypeError, ValueError) as error:
            param = "chat_template_kwargs" if "template_variables" in str(error) else "tools"
            raise ApiError(400, str(error), "invalid_value", param) from error

    async def open(self, stack: AsyncExitStack, prediction: list[int]) -> None:
        request = self._request
        stack.callback(self.session.close)
        if (seed := request.sampling.seed) is not None and self._index:
            sampling = dataclasses.replace(request.sampling, seed=(seed + self._index) % 2**64)
            request = dataclasses.replace(request, sampling=sampling)
        with _bad_request(request.messages_param):
            if texts := request.texts:
                self.session.append(texts[self._index * len(texts) // request.choices])
            else:
                request.fill(self.session)
        drafter = PredictionDrafter(prediction) if prediction else default_drafter(self._model)
        with _bad_request(None):
            if request.task == "count":
                self.prompt_tokens = await self.session.count_tokens()
            else:
                stream = request.stream(self.session, logprobs=request.logprobs, drafter=drafter)
                self._stream = await stack.enter_async_context(stream)

    def _stop_string(self) -> str | None:
        """The one that has ended the reply. It follows the text, in what the tokens spell."""
        reply, tokenizer, stops = self.session.reply, self._model.tokenizer, self._request.stop
        if not (stops and reply and tokenizer and reply.finish_reason == "stop"):
            return None
        longest_first = sorted(stops, key=len, reverse=True)
        count = len(longest_first[0].encode()) + 4 * _CHARACTERS_BEFORE_A_STOP
        spelled = tokenizer.decode(token.id for token in reply.tokens[-count:])
        before = reply.text[-_CHARACTERS_BEFORE_A_STOP:]
        return next((stop for stop in longest_first if before + stop in spelled), None)

    def _calls(self, token: moe_sdk.Token) -> Iterator[Call]:
        whole = {call.id: arguments_text(call) for call in token.tool_calls}
        for each in token.tool_call_deltas:
            is_first, self._open_call = each.index != self._open_call, each.index
            yield Call(each.id, each.name, each.arguments, is_first, whole.get(each.id))

    async def _next(self) -> moe_sdk.Token | None:
        """A format and a logit_bias can turn out to contradict each other at any token."""
        with _bad_request(None):
            return await anext(self._stream, None)

    async def run(self, emit: Emit) -> None:
        tokenizer = self._model.tokenizer if self._request.logprobs is not None else None
        silent: list[moe_sdk.Token] = []  # markup, or the start of what a later token shows
        while token := await self._next():
            self.prompt_tokens = self.prompt_tokens or token.position
            if not (token.text or token.reasoning or token.tool_call_deltas or token.finish_reason):
                silent.append(token)
                continue
            if token.reasoning:
                self.reasoning_tokens += len(silent) + 1
            token = self._request.limit_calls(token)
            delta = Delta(
                choice=self._index,
                reasoning=token.reasoning,
                text=token.text,
                calls=tuple(self._calls(token)),
                logprobs=_logprobs(tokenizer, silent, token) if tokenizer else [],
                finish="length" if token.finish_reason == "context" else token.finish_reason,
                stop_string=self._stop_string() if token.finish_reason else None,
            )
            silent.clear()
            await emit(delta)
            if delta.finish:
                break
        await self._stream.aclose()


async def _open_choices(
    model: moe_sdk.Model, request: ApiRequest, stack: AsyncExitStack
) -> list[_Choice]:
    size = model.plan.vocabulary_size
    if max(request.sampling.logit_bias or (), default=0) >= size:
        raise invalid("logit_bias", f"must have token ids below {size}")
    prediction = []
    if request.prediction and model.tokenizer:
        with _bad_request("prediction"):
            prediction = await model.tokenizer.encode(request.prediction)
    choices = []
    for index in range(request.choices):
        choices.append(_Choice(model, request, index))
        await choices[-1].open(stack, prediction[: model.plan.context_length])
    return choices


async def _embed(model: moe_sdk.Model, request: ApiRequest, emit: Emit) -> Usage:
    with _bad_request("input"):
        try:
            rows = await model.embed(request.texts)
        except moe_sdk.UnsupportedModelError as error:  # its message has the model's path
            raise ApiError(400, "this model cannot embed that", "invalid_value") from error
    if (size := request.dimensions) is not None:
        if size > rows.shape[1]:
            raise invalid("dimensions", f"must be {rows.shape[1]} at most")
        rows = rows[:, :size] / np.linalg.norm(rows[:, :size], axis=1, keepdims=True).clip(1e-12)
    await emit(Accepted())
    count = 0
    for text, row in zip(request.texts, rows, strict=True):
        tokenizer = model.tokenizer if isinstance(text, str) else None
        count += len(await tokenizer.encode(str(text)) if tokenizer else text)
        await emit(Delta(embedding=row))
        await anyio.lowlevel.checkpoint()
    return Usage(prompt_tokens=count)


def _usage(request: ApiRequest, choices: list[_Choice]) -> Usage:
    """Each prompt counts once, however many choices answer it."""
    each_prompt = choices[:: len(choices) // max(len(request.texts), 1)]
    usage = Usage.of([each.session for each in choices], sum(c.prompt_tokens for c in each_prompt))
    if not request.prediction:  # the APIs count only the client's own draft
        usage = dataclasses.replace(usage, drafted_tokens=0, accepted_tokens=0)
    costs = [reply.usage for each in choices if (reply := each.session.reply)]
    return dataclasses.replace(
        usage,
        reasoning_tokens=sum(each.reasoning_tokens for each in choices),
        first_token_seconds=min((each.first_token_seconds for each in costs), default=0),
        tokens_per_second=sum(each.tokens_per_second for each in costs),
    )


class LocalBackend:
    def __init__(self, model: moe_sdk.Model | Callable[[], moe_sdk.Model | None]) -> None:
        self._model = model
        self._large_prompt = anyio.Lock()

    def _loaded(self) -> moe_sdk.Model:
        model = self._model if isinstance(self._model, moe_sdk.Model) else self._model()
        if model is None:
            raise ApiError(503, "the model is not loaded yet", "model_unavailable")
        return model

    async def context_length(self) -> int:
        if (model := self._loaded()).closed:
            raise ApiError(503, "the model was closed", "model_unavailable")
        return model.plan.context_length

    async def _open(self, request: ApiRequest, stack: AsyncExitStack) -> list[_Choice]:
        model = self._loaded()
        if request.body_bytes < _LARGE_BODY_BYTES:
            return await _open_choices(model, request, stack)
        # Tokenizing can take 200 times a text's size in memory, so large prompts queue. A cancel
        # would not stop the tokenizer's thread, so it must not release the lock.
        async with self._large_prompt:
            with anyio.CancelScope(shield=True):
                choices = await _open_choices(model, request, stack)
        return choices

    async def generate(self, request: ApiRequest, emit: Emit) -> Usage:
        try:
            async with AsyncExitStack() as stack:
                if request.task == "embed":
                    if request.body_bytes >= _LARGE_BODY_BYTES:
                        await stack.enter_async_context(self._large_prompt)
                    return await _embed(self._loaded(), request, emit)
                choices = await self._open(request, stack)
                await emit(Accepted())
                async with task_group() as tasks:
                    for choice in choices if request.task == "reply" else ():
                        tasks.start_soon(choice.run, emit)
                return _usage(request, choices)
        except moe_sdk.ContextOverflowError as error:
            code = "context_length_exceeded"
            raise ApiError(400, str(error), code, request.messages_param) from error
        except moe_sdk.ClosedError as error:
            raise ApiError(503, "the model was closed", "model_unavailable") from error
        except moe_sdk.MoeError as error:
            _logger.error("a request failed: %s", error)
            if isinstance(error, moe_sdk.MemoryBudgetError):
                raise ApiError(503, str(error), "out_of_memory") from error
            raise ApiError(500, str(error), "server_error") from error
