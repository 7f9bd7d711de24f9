"""A higher priority goes first and gets eight times the share. A lower one still gets its share."""

import pytest

from moe_sdk._scheduler.scheduler import MOST_ENTRIES
from tests.scheduler.fakes import STEP_TOKENS, Rig

FOR_EVER = 10**4


@pytest.mark.parametrize("high", [1, 1000])
@pytest.mark.parametrize("count", [MOST_ENTRIES, 2 * MOST_ENTRIES])
def test_a_reply_beside_a_full_step_of_higher_ones_gets_an_eighth_of_their_tokens(high, count):
    rig = Rig()
    others = [rig.ask(1, FOR_EVER, priority=high) for _ in range(count)]
    low = rig.ask(1, FOR_EVER)
    rig.turn(count)
    assert len(low.draws) == pytest.approx(len(others[0].draws) / 8, abs=1.5)
    assert len({len(other.draws) for other in others}) <= 2


def test_a_few_higher_replies_are_in_every_step_and_the_others_take_turns():
    rig = Rig()
    lows = [rig.ask(1, FOR_EVER) for _ in range(200)]
    rig.turn(10)
    highs = [rig.ask(1, FOR_EVER, priority=1) for _ in range(10)]
    rig.turn(101)
    assert {len(each.draws) for each in highs} == {100}
    counts = [len(each.draws) for each in lows]
    assert max(counts) - min(counts) <= 2


@pytest.mark.parametrize("length", [40, 20 * STEP_TOKENS])
def test_a_reply_starts_and_goes_on_beside_the_prompts_of_higher_ones(length):
    rig = Rig()
    for _ in range(MOST_ENTRIES):
        rig.ask(length, priority=1)
    low = rig.ask(20, FOR_EVER)
    rig.turn(40)
    assert len(low.draws) >= 30


def test_a_prompt_is_not_starved_by_a_stream_of_higher_ones():
    rig = Rig()
    low, high = rig.ask(100 * STEP_TOKENS), []
    for _ in range(90):
        if sum(each.is_runnable for each in high) < 2:
            high.append(rig.ask(STEP_TOKENS, priority=1))
        rig.turn()
    assert 9 <= low.position // STEP_TOKENS <= 12


def test_each_of_three_priorities_gets_eight_times_the_next():
    rig = Rig()
    requests = [rig.ask(400 * STEP_TOKENS, priority=priority) for priority in (9, 0, -3)]
    rig.turn(3 * (64 + 8 + 1))
    chunks = [request.position // STEP_TOKENS for request in requests]
    assert chunks == pytest.approx([192, 24, 3], abs=1)


def test_a_higher_prompt_goes_next_however_many_wait():
    rig = Rig()
    for _ in range(20):
        rig.ask(10 * STEP_TOKENS)
    rig.turn(3)
    high = rig.ask(STEP_TOKENS, priority=1)
    rig.turn(2)  # one chunk was in flight
    assert len(high.draws) == 1


def test_a_new_priority_applies_to_a_request_that_is_queued():
    rig = Rig()
    *_, last = [rig.ask(STEP_TOKENS) for _ in range(10)]
    rig.turn()
    rig.scheduler.set_priority(last.slot, 1)
    rig.turn(2)
    assert len(last.draws) == 1


@pytest.mark.parametrize(("prompt", "reply", "weight"), [(0, 0, 1), (5, 0, 8), (0, 1, 1 / 8)])
def test_the_lanes_share_time_by_priority(prompt, reply, weight):
    rig = Rig()
    rig.ask(5000, priority=prompt)
    rig.ask(1, FOR_EVER, priority=reply)
    rig.wait()
    assert rig.scheduler.batches["long"].step.weight == weight
