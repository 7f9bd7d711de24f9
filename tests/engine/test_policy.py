from hypothesis import given
from hypothesis import strategies as st

from moe_sdk._engine.policy import PROMPT_TOKENS_BESIDE_REPLIES, Demand, share_step

STEP_TOKENS = 512


def test_a_lone_prompt_takes_the_whole_step():
    assert share_step([Demand(5000)], STEP_TOKENS) == [STEP_TOKENS]


def test_a_prompt_beside_replies_takes_a_short_slice():
    assert share_step([Demand(5000), Demand(1), Demand(1)], STEP_TOKENS) == [
        PROMPT_TOKENS_BESIDE_REPLIES,
        1,
        1,
    ]


def test_a_higher_priority_goes_first():
    assert share_step([Demand(5000), Demand(5000, priority=1)], STEP_TOKENS) == [0, STEP_TOKENS]


@given(st.lists(st.builds(Demand, st.integers(1, 2000), st.integers(-2, 2)), min_size=1))
def test_a_step_is_never_empty_or_overfull(demands):
    shares = share_step(demands, STEP_TOKENS)
    assert 0 < sum(shares) <= STEP_TOKENS
    assert all(0 <= share <= demand.tokens for share, demand in zip(shares, demands, strict=True))
