"""Each field of Sampling, against NumPy, and that against transformers' logits processors."""

import dataclasses
import math
import pickle
from collections import Counter

import anyio
import numpy as np
import pytest

import moe_sdk
from moe_sdk import Sampling
from tests.support import tiny
from tests.support.measures import log_softmax
from tests.support.sessions import GREEDY, continuation, raw_session

pytestmark = pytest.mark.anyio

PROMPT = tiny.random_ids(30)
TOKENS = tiny.END + 1
DRAWS = 3000


async def last_logits(model, ids):
    return (await model.logits(ids, start=len(ids) - 1))[0, :TOKENS]


def probabilities(logits, settings):
    """Each filter sees what the one before it has left, scaled to a sum of 1."""
    order = np.argsort(-logits)
    chances = np.exp(log_softmax(logits[order] / settings["temperature"]))
    chances[settings.get("top_k", len(chances)) :] = 0
    chances[chances.cumsum() - chances >= settings.get("top_p", 2) * chances.sum()] = 0
    chances[chances < settings.get("min_p", 0) * chances[0]] = 0
    return (chances / chances.sum())[np.argsort(order)]


def penalized(logits, ids, penalty):
    seen = logits[ids]
    logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
    return logits


each_filter = pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)


@pytest.mark.reference
@each_filter
async def test_the_expected_distribution_is_that_of_transformers(model, settings):
    import torch
    import transformers

    processors = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = await last_logits(model, PROMPT[:2])
    scores = torch.tensor(logits[None])
    for name, processor in processors.items():
        if name in settings:
            scores = processor(settings[name])(None, scores)
    expected = scores[0].double().softmax(-1).numpy()
    np.testing.assert_allclose(probabilities(logits, settings), expected, rtol=1e-5)


@pytest.mark.slow
@each_filter
async def test_draws_follow_the_distribution(model, settings):
    counts = np.zeros(TOKENS)

    async def draw(seeds):
        for seed in seeds:
            (token,) = await continuation(model, PROMPT[:2], 1, Sampling(seed=seed, **settings))
            counts[token] += 1

    async with anyio.create_task_group() as tasks:
        for first in range(50):
            tasks.start_soon(draw, range(first, DRAWS, 50))

    expected = DRAWS * probabilities(await last_logits(model, PROMPT[:2]), settings)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    # Chi-squared, within five standard deviations of its mean.
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert statistic < common.sum() + 5 * math.sqrt(2 * common.sum())


async def greedy_by_hand(model, adjust, count=40):
    ids = list(PROMPT)
    for _ in range(count):
        ids.append(int(adjust(await last_logits(model, ids), ids).argmax()))
    assert ids[len(PROMPT) :] != await continuation(model, PROMPT, count, GREEDY)
    return ids[len(PROMPT) :]


async def test_the_repetition_penalty_counts_the_whole_context(model):
    expected = await greedy_by_hand(model, lambda logits, ids: penalized(logits, ids, 1.7))
    sampling = Sampling(temperature=0, repetition_penalty=1.7)
    assert await continuation(model, PROMPT, 40, sampling) == expected


@pytest.mark.reference
async def test_the_repetition_penalty_is_that_of_transformers(model):
    import torch
    import transformers

    processor = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = await greedy_by_hand(
        model, lambda logits, ids: processor(torch.tensor([ids]), torch.tensor(logits[None]))
    )
    sampling = Sampling(temperature=0, repetition_penalty=1.7)
    assert await continuation(model, PROMPT, 40, sampling) == expected


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-2, 0.9)])
async def test_presence_and_frequency_count_only_the_reply(model, presence, frequency):
    def adjust(logits, ids):
        for token, count in Counter(ids[len(PROMPT) :]).items():
            logits[token] -= presence + frequency * count
        return logits

    sampling = Sampling(temperature=0, presence_penalty=presence, frequency_penalty=frequency)
    assert await continuation(model, PROMPT, 40, sampling) == await greedy_by_hand(model, adjust)


async def test_a_bias_can_force_or_forbid_a_token(model):
    assert await continuation(model, PROMPT, 3, Sampling(logit_bias={65: 100})) == [65] * 3
    second, best = np.argsort(await last_logits(model, PROMPT))[-2:].tolist()
    sampling = Sampling(temperature=0, logit_bias={best: -math.inf})
    assert await continuation(model, PROMPT, 1, sampling) == [second]


async def test_forbidding_every_token_is_an_error(model):
    sampling = Sampling(logit_bias=dict.fromkeys(range(TOKENS), -math.inf))
    with pytest.raises(ValueError, match="rules out every token"):
        await continuation(model, PROMPT, 1, sampling)


async def test_padding_past_the_vocabulary_is_never_drawn(model):
    assert max(await continuation(model, PROMPT, 500, Sampling(temperature=100))) < TOKENS


async def test_logprobs_come_before_temperature_and_penalties(model):
    sampling = Sampling(temperature=3, repetition_penalty=2, logit_bias={1: 2}, seed=1)
    session = raw_session(model, PROMPT, sampling)
    reply = await session.generate(max_tokens=20, ignore_eos=True, logprobs=4)
    expected = log_softmax((await model.logits(session.tokens))[:, :TOKENS])
    for token in reply.tokens:
        row = expected[token.position - 1]
        best = np.argsort(-row)[:4]
        assert token.logprob == pytest.approx(row[token.id], abs=1e-5)
        assert [rival for rival, _ in token.top_logprobs] == best.tolist()
        assert [value for _, value in token.top_logprobs] == pytest.approx(row[best], abs=1e-5)


async def test_logprobs_are_absent_unless_asked_for(model):
    (token,) = (await raw_session(model, PROMPT).generate(max_tokens=1)).tokens
    assert (token.logprob, token.top_logprobs) == (None, ())


@pytest.mark.parametrize("settings", ['{"top_k": 1}', '{"top_p": 0}'])
async def test_fields_left_out_take_the_sessions_and_then_the_checkpoints(spare_folder, settings):
    (spare_folder / "generation_config.json").write_text(settings)
    async with moe_sdk.load(spare_folder) as model:
        greedy = await continuation(model, PROMPT, 20, GREEDY)
        assert await continuation(model, PROMPT, 20, Sampling(temperature=9)) == greedy
        session = raw_session(model, PROMPT, Sampling(logit_bias={65: 100}))
        assert (await session.generate(max_tokens=2, sampling=Sampling(top_k=9))).text == "AA"


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"temperature": -1}, ValueError),
        ({"temperature": math.nan}, ValueError),
        ({"temperature": "1"}, TypeError),
        ({"top_k": 1.5}, TypeError),
        ({"top_p": 0}, ValueError),
        ({"min_p": 2}, ValueError),
        ({"seed": 2**64}, ValueError),
        ({"repetition_penalty": 0}, ValueError),
        ({"logit_bias": {1: math.inf}}, ValueError),
        ({"logit_bias": [1]}, TypeError),
    ],
)
def test_a_wrong_field_is_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        Sampling(**settings)


def test_sampling_is_a_frozen_value():
    biases = {1: 2.0}
    sampling = Sampling(top_k=3, logit_bias=biases)
    biases.clear()
    assert sampling.logit_bias == {1: 2.0}
    assert {pickle.loads(pickle.dumps(sampling))} == {sampling}
    with pytest.raises(dataclasses.FrozenInstanceError):
        sampling.top_k = 4
