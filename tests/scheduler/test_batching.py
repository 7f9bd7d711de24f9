from hypothesis import given
from hypothesis import strategies as st

from moe_sdk._native.binding import lib
from moe_sdk._scheduler.lanes import MOST_ENTRIES, PROMPT_TOKENS_BESIDE_REPLIES, Room, long_weight

STEP_TOKENS = 512


def shares(demands, long_tokens=STEP_TOKENS):
    room = Room(long_tokens=long_tokens)
    lanes = (room.lane_for(tokens) for tokens in demands)
    return [(lane, lane and room.take(lane, n)) for lane, n in zip(lanes, demands, strict=True)]


def test_a_long_prompt_takes_a_whole_step_apart_from_the_replies():
    assert shares([5000, 1, 5000, 1]) == [
        ("long", STEP_TOKENS),
        ("quick", 1),
        (None, None),
        ("quick", 1),
    ]


def test_short_prompts_join_the_replies_while_they_are_few():
    most = PROMPT_TOKENS_BESIDE_REPLIES
    assert shares([1, most - 5, 10, 5]) == [
        ("quick", 1),
        ("quick", most - 5),
        ("long", 10),
        ("quick", 5),
    ]


def test_a_short_prompt_does_not_wait_for_the_long_step():
    assert shares([5000, 20], long_tokens=0) == [(None, None), ("quick", 20)]


def test_the_higher_priority_gets_more_of_the_time():
    assert long_weight(0, 1) < long_weight(3, 3) == 1 < long_weight(1, 0)


@given(st.lists(st.integers(1, 3) | st.integers(1, 2000), min_size=1), st.integers(1, 300))
def test_no_step_is_overfull_and_the_first_in_line_runs(some, repeats):
    demands = some * repeats
    given_out = shares(demands)
    assert given_out[0][1] > 0
    for lane, most in (("quick", lib.MOE_QUICK_STEP_TOKENS), ("long", STEP_TOKENS)):
        taken = [share for name, share in given_out if name == lane]
        assert len(taken) <= MOST_ENTRIES
        assert sum(taken) <= most
