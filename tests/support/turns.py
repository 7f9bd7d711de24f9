"""Replies whose every bit can be compared with a cold run's, and the work that they took."""

import pytest

from moe_sdk import Sampling
from tests.support import tiny
from tests.support.sessions import cold, raw_session

# Digits never merge, so a reply of them is tokenized again as it was drawn.
DIGITS = Sampling(temperature=1, seed=7, logit_bias=dict.fromkeys(b"0123456789", 50))


def digits(count, seed=0):
    return "".join(str(token % 10) for token in tiny.random_ids(count, seed))


def bits(tokens):
    return [(token.id, token.position, token.top_logprobs) for token in tokens]


async def answer(session, prompt=None, count=12, **keywords):
    """The new tokens."""
    keywords = {"max_tokens": count, "ignore_eos": True, "logprobs": 2} | keywords
    return [token async for token in session.stream(prompt, **keywords)]


async def assert_cold_run_gives(model, start, sampling, tokens):
    expected = await answer(cold(raw_session(model, start, sampling)), count=len(tokens))
    assert bits(tokens) == bits(expected)


async def assert_as_if_cold(model, session, tokens):
    """`tokens` are the last that the session drew."""
    await assert_cold_run_gives(
        model, session.tokens[: tokens[0].position], session._sampling, tokens
    )


class Work:
    """Counts the tokens that went through the model's Experts, whatever the statistics claim."""

    def __init__(self, model):
        if not model.plan.experts_per_token:
            pytest.skip("tokens are counted by their Experts, which a dense model lacks")
        self._model = model
        self._before = self._total()

    def _total(self):
        usage = self._model.experts.usage().sum(axis=1)
        return int(usage.max()) // self._model.plan.experts_per_token

    @property
    def tokens(self):
        return self._total() - self._before
