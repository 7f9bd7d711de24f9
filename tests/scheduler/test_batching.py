"""What goes into each step."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_sdk import ClosedError, NumericError
from moe_sdk._native import protocol
from moe_sdk._native.binding import lib
from moe_sdk._scheduler.scheduler import MOST_ENTRIES, PROMPT_TOKENS_BESIDE_REPLIES
from tests.scheduler.fakes import STEP_TOKENS, AnyToken, Rig


def test_the_scheduler_imports_no_cffi():
    # The package's own __init__ imports everything, so an empty one stands in for it.
    program = (
        "import importlib.util, sys\n"
        "spec = importlib.util.find_spec('moe_sdk')\n"
        "sys.modules['moe_sdk'] = importlib.util.module_from_spec(spec)\n"
        "sys.modules['_moe_sdk_native'] = sys.modules['cffi'] = None\n"
        "import moe_sdk._scheduler.scheduler"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_protocols_constants_are_the_cores():
    assert protocol.MOST_TOP_LOGPROBS == lib.MOE_MAX_TOP_LOGPROBS
    assert protocol.MOST_DRAFT_TOKENS == lib.MOE_MAX_DRAFT_TOKENS
    assert protocol.QUICK_STEP_TOKENS == lib.MOE_QUICK_STEP_TOKENS


def test_a_long_prompt_takes_a_whole_step_apart_from_the_replies():
    rig = Rig()
    for length in (5000, 1, 5000, 1):
        rig.ask(length)
    rig.turn()
    assert dict(rig.engine.passes) == {"long": [STEP_TOKENS], "repeat": [1, 1]}


def test_short_prompts_join_the_replies_while_they_are_few():
    rig, most = Rig(), PROMPT_TOKENS_BESIDE_REPLIES
    for length in (1, most - 5, 10, 5):
        rig.ask(length)
    rig.turn()
    assert dict(rig.engine.passes) == {"long": [10], "repeat": [most - 5, 5, 1]}


def test_a_short_prompt_does_not_wait_for_the_long_step():
    rig = Rig()
    long = rig.ask(5000)
    rig.turn(lanes=[])
    short = rig.ask(20)
    rig.turn(lanes=["quick"])
    assert (len(short.draws), long.position) == (1, 0)


def test_plain_replies_repeat_in_one_step_until_another_comes():
    rig = Rig()
    first = rig.ask(1, reply=5)
    rig.turn(3)
    (step,) = rig.engine.steps
    rig.scheduler.set_limit(first, 100)
    rig.turn(5)
    assert rig.engine.steps == [step]
    rig.ask(1, reply=5)
    rig.turn(2)
    assert [tokens for _, tokens in rig.engine.passes] == [[1]] * 9 + [[1, 1]]


def test_a_guided_reply_is_in_every_pass_of_its_neighbour():
    rig = Rig()
    plain, guided = rig.ask(1, reply=50), rig.ask(1, reply=50, guide=AnyToken(rig.clock))
    rig.turn(20)
    assert len(plain.draws) == len(guided.draws) == len(rig.engine.passes) == 20


def test_slow_masks_leave_some_replies_to_the_next_step_and_starve_none():
    rig = Rig()
    requests = [rig.ask(1, reply=50, guide=AnyToken(rig.clock, 0.0015)) for _ in range(9)]
    rig.turn(12)
    assert {len(tokens) for _, tokens in rig.engine.passes} == {3}
    assert {len(request.draws) for request in requests} == {4}


def test_a_paused_request_stops_and_goes_on_where_it_was():
    rig = Rig()
    request = rig.ask(3 * STEP_TOKENS, reply=4)
    rig.turn()
    rig.scheduler.pause(request)
    rig.turn(5)
    assert (request.position, rig.scheduler.batches) == (STEP_TOKENS, {})
    rig.scheduler.set_limit(request, 3 * STEP_TOKENS + 3, start=True)
    rig.finish(request)
    assert (len(request.draws), request.slot.evaluated_tokens) == (4, 3 * STEP_TOKENS)


def test_a_sessions_next_request_waits_for_the_step_that_holds_its_sequence():
    rig = Rig()
    old = rig.ask(5, reply=50)
    rig.turn(2)
    rig.scheduler.abandon(old)
    new = rig.ask([*old.tokens[:5], 1, 2], slot=old.slot)
    rig.finish(new)
    assert (len(new.draws), new.slot.evaluated_tokens) == (1, 5 + 2)


def test_prompts_with_the_same_start_evaluate_it_once():
    rig = Rig()
    start = rig.tokens(700)
    requests = [rig.ask(start + rig.tokens(100)) for _ in range(5)]
    rig.finish(*requests)
    assert sum(request.slot.evaluated_tokens for request in requests) == 700 + 5 * 100


@pytest.mark.parametrize("fate", ["paused", "failed"])
def test_a_follower_goes_on_without_its_leader(fate):
    rig = Rig()
    prompt = rig.tokens(2000)
    leader, follower = rig.ask(prompt), rig.ask(prompt)
    rig.turn()
    if fate == "paused":
        rig.scheduler.pause(leader)
    else:
        leader.fail(NumericError())
    rig.finish(follower)
    assert len(follower.draws) == 1
    assert leader.slot.evaluated_tokens + follower.slot.evaluated_tokens == 2000


def test_closing_fails_every_request_and_frees_every_page():
    rig = Rig(pages=200)
    prompt = rig.tokens(3000)
    requests = [rig.ask(each, reply=9) for each in (1, prompt, prompt, 3000, 3000, 3000)]
    rig.turn()
    rig.scheduler.close(ClosedError("closed"))
    rig.turn(2)
    assert {type(request.error) for request in requests} == {ClosedError}
    assert (rig.engine.used_pages(), rig.scheduler.cache.reserved.total) == (0, 0)


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 3) | st.integers(1, 2000), min_size=1, max_size=8), st.integers(1, 20)
)
def test_no_step_is_overfull_and_every_request_gets_its_tokens(lengths, repeats):
    rig = Rig()  # whose engine checks the size of each step
    requests = [rig.ask(length, reply=2) for length in (lengths * repeats)[: 2 * MOST_ENTRIES]]
    rig.finish(*requests)
    for request in requests:
        length = request.prompt.length
        assert [draw.token for draw in request.draws] == [length, length + 1]
