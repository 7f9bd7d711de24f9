"""What a model can be asked without drawing: logits, the scores of texts, and embeddings.

The arrays that these fill are outside the memory budget. Cancelled, their work is dropped.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from moe_sdk._base import validate
from moe_sdk._base.errors import ContextOverflowError
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.history import History
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.protocol import Outputs
from moe_sdk._scheduler.request import PromptMeter, Request, Slot
from moe_sdk._scheduler.scheduler import MOST_ENTRIES

Texts = Iterable[str | Iterable[int]]


async def _evaluate(model: LoadedModel, requests: Sequence[Request]) -> None:
    """Runs them in shared steps, and keeps none of their state."""
    scheduler = model.scheduler
    model.native.check_open()
    try:
        for request in requests:
            scheduler.set_limit(request, len(request.tokens))
        for request in requests:
            await scheduler.complete(request, len(request.tokens))
            if request.error is not None:
                raise request.error
    finally:
        for request in requests:
            scheduler.abandon(request)
            if request.slot.sequence is not None:
                scheduler.cache.release(request.slot.sequence)


def _request(tokens: TokenArray, outputs: Outputs, slot: Slot | None = None) -> Request:
    slot = slot or Slot(shares_prefixes=False)
    return Request(slot=slot, tokens=tokens, prompt=PromptMeter(0), outputs=outputs)


def _batches(model: LoadedModel, texts: Sequence[TokenArray]) -> Iterator[range]:
    """The indices of as many texts as fill a step."""
    first = size = 0
    for index, text in enumerate(texts):
        if size and (size + len(text) > model.plan.step_tokens or index - first == MOST_ENTRIES):
            yield range(first, index)
            first, size = index, 0
        size += len(text)
    yield range(first, len(texts))


def _overflow(model: LoadedModel, what: str, count: int) -> ContextOverflowError:
    limit = model.plan.context_length
    return ContextOverflowError(
        f"{what} {count} tokens, and the context holds {limit}{model.q8_remedy(count)}",
        tokens=count,
        limit=limit,
    )


async def _encoded(
    model: LoadedModel, name: str, texts: Texts, encode: Callable[[str], TokenArray], before: int
) -> list[TokenArray]:
    """`before` tokens of the context are taken."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise TypeError(f"{name} must be a list of strings, not {type(texts).__name__}")
    context_length, listed = model.plan.context_length, list(texts)

    def ids_of(label: str, text: object) -> TokenArray:
        if not isinstance(text, str):
            return validate.token_ids(label, text, model.plan.vocabulary_size)
        try:
            tokenizer = model.assets.require_tokenizer()
            tokenizer._refuse_if_far_too_long(validate.text(label, text), context_length)
        except ContextOverflowError as error:
            raise _overflow(model, f"{label} has more than", error.tokens) from None
        return encode(text)

    def checked(index: int, text: object) -> TokenArray:
        label = f"{name}[{index}]"
        if not (ids := ids_of(label, text)):
            raise ValueError(f"{label} is empty")
        if before + len(ids) > context_length:
            raise _overflow(
                model, f"{label}{' with the prompt' * bool(before)} has", before + len(ids)
            )
        return ids

    return await anyio.to_thread.run_sync(
        lambda: [checked(*each) for each in enumerate(listed)], abandon_on_cancel=True
    )


async def logits(model: LoadedModel, tokens: TokenArray, start: int) -> NDArray[np.float32]:
    if len(tokens) > model.plan.context_length:
        raise _overflow(model, "ids has", len(tokens))
    rows = np.empty((len(tokens) - start, model.plan.vocabulary_size), np.float32)
    await _evaluate(model, [_request(tokens, Outputs(rows))])
    return rows


async def scores(
    model: LoadedModel, history: History, slot: Slot, candidates: Texts
) -> list[float]:
    """`history` has no edits left. The slot keeps the prompt's state."""
    prompt, reply, markup = history.tokens[:], history.accepted_reply, model.assets.markup
    opening = None if reply.parts else reply.opening
    if opening is not None and markup is not None:
        prompt.extend(markup.reply_start(opening, "", answers=True))

    def encode(text: str) -> TokenArray:
        tokenizer = model.assets.require_tokenizer()
        return tokenizer._encode_more(text) if opening is None else tokenizer._encode(text)

    texts = await _encoded(model, "candidates", candidates, encode, len(prompt))
    row = np.empty((1, model.plan.vocabulary_size), np.float32)
    request = _request(prompt, Outputs(row), slot)
    request.reply_position, request.preamble_length = len(history.tokens), history.preamble_length
    model.native.check_open()
    await model.scheduler.complete(request, len(prompt))
    if request.error is not None:
        raise request.error
    shifted = row[0].astype(np.float64) - row.max()
    firsts = shifted - np.log(np.exp(shifted).sum())
    rests = [np.empty(len(text) - 1, np.float32) for text in texts]
    for batch in _batches(model, texts):
        requests = [
            _request(
                prompt + texts[index][:-1],
                Outputs(rests[index], "logprob", texts[index][1:]),
                Slot(priority=slot.priority),
            )
            for index in batch
            if len(rests[index])
        ]
        await _evaluate(model, requests)
    return [
        float(firsts[text[0]] + rest.sum(dtype=np.float64))
        for text, rest in zip(texts, rests, strict=True)
    ]


async def embeddings(model: LoadedModel, texts: Texts) -> NDArray[np.float32]:
    assets, pooling = model.assets, model.assets.require_pooling()

    def encode(text: str) -> TokenArray:
        ids = assets.require_tokenizer()._encode(text)
        return array("i", assets.start_tokens) + ids + array("i", assets.end_tokens)

    encoded = await _encoded(model, "texts", texts, encode, 0)
    result = np.empty((len(encoded), model.hidden_size), np.float32)
    for batch in _batches(model, encoded):
        inputs = [pooling.inputs(encoded[index]) for index in batch]
        states = [np.empty((pooling.rows(ids), model.hidden_size), np.float32) for ids in inputs]
        pairs = zip(inputs, states, strict=True)
        await _evaluate(model, [_request(ids, Outputs(rows, "hidden")) for ids, rows in pairs])
        if states:
            pooled = await anyio.to_thread.run_sync(list, map(pooling.pooled, states))
            result[batch.start : batch.stop] = pooled
    return result
