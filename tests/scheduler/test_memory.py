"""Memory is reserved before a step is submitted, so the engine never has to refuse one."""

import random

import pytest

from moe_sdk import MemoryBudgetError, NumericError
from moe_sdk._scheduler.request import IDLE_AFTER_SECONDS
from tests.scheduler.fakes import PAGE, Rig


def idle_sessions(rig, count, pages):
    requests = []
    for _ in range(count):
        requests.append(rig.ask(pages * PAGE))
        rig.finish(requests[-1])
    return [request.slot for request in requests]


def holders(slots):
    return [slot.sequence is not None for slot in slots]


def test_only_as_many_of_the_longest_idle_are_evicted_as_it_takes():
    rig = Rig(pages=50)
    slots = idle_sessions(rig, 5, pages=10)
    rig.finish(rig.ask(15 * PAGE))
    assert (holders(slots), rig.engine.refusals) == ([False, False, True, True, True], 0)


def test_closed_sessions_are_evicted_before_idle_ones():
    rig = Rig(pages=30)
    *slots, newest = idle_sessions(rig, 3, pages=10)
    rig.scheduler.cache.close(newest)
    rig.finish(rig.ask(10 * PAGE))
    assert (holders(slots), rig.scheduler.cache.closed) == ([True, True], {})


def test_evictions_go_on_while_shared_pages_make_them_free_little():
    rig = Rig(pages=16)
    start = rig.tokens(10 * PAGE)
    requests = [rig.ask(start + rig.tokens(PAGE)) for _ in range(6)]
    rig.finish(*requests)
    rig.finish(rig.ask(3 * PAGE))
    assert (sum(holders(each.slot for each in requests)), rig.engine.refusals) == (3, 0)


def test_a_request_waits_for_an_earlier_one_and_holds_later_ones_back():
    rig = Rig(pages=20)
    first, second, third = rig.ask(15 * PAGE, reply=30), rig.ask(10 * PAGE), rig.ask(PAGE)
    rig.turn(20)
    assert [each.started for each in (first, second, third)] == [True, False, False]
    rig.finish(first, second, third)
    evaluated = [each.slot.evaluated_tokens // PAGE for each in (first, second, third)]
    assert (evaluated, rig.engine.refusals) == ([15, 10, 1], 0)


def test_a_reader_that_has_gone_away_is_idle_after_a_second_and_nothing_polls():
    rig = Rig(pages=20)
    absent = rig.ask(15 * PAGE)
    rig.turn(2)
    waiting = rig.ask(10 * PAGE)
    rig.turn(2)
    assert list(rig.clock.timers.values()) == [absent.idle_at]
    rig.wait(0.9 * IDLE_AFTER_SECONDS)
    assert absent.slot.sequence is not None
    rig.wait(0.1 * IDLE_AFTER_SECONDS)
    rig.turn(2)
    assert (absent.slot.sequence, len(waiting.draws), rig.clock.timers) == (None, 1, {})


@pytest.mark.parametrize("models", [1, 2])
def test_a_higher_priority_preempts_a_running_reply_which_then_goes_on(models):
    rig = Rig(pages=20)
    low = rig.ask(15 * PAGE, reply=40)
    rig.turn(5)
    scheduler = rig.scheduler if models == 1 else rig.add_model()
    high = rig.ask(10 * PAGE, priority=1, scheduler=scheduler)
    rig.turn(4)
    assert (len(high.draws), low.is_runnable) == (1, True)
    scheduler.pause(high)
    rig.finish(low)
    assert [draw.token for draw in low.draws] == list(range(15 * PAGE, 15 * PAGE + 40))
    assert rig.engine.refusals == 0


def test_a_reply_that_grows_makes_room_before_it_runs_ahead():
    rig = Rig(pages=11)
    (idle,) = idle_sessions(rig, 1, pages=10)
    request = rig.ask(1, reply=8)
    while len(request.draws) < 2 * PAGE:
        rig.turn()
        rig.scheduler.set_limit(request, len(request.tokens) + 7, start=True)
    assert (idle.sequence, rig.engine.refusals) == (None, 0)


def test_drafts_are_dropped_before_a_running_reply_is_preempted():
    rig = Rig(pages=3)
    drafting, other = rig.ask(PAGE - 2), rig.ask(PAGE + 1, reply=30)
    rig.turn(2)
    drafting.drafts = tuple(range(PAGE - 1, PAGE + 9))
    rig.scheduler.set_limit(drafting, PAGE - 1, start=True)
    rig.finish(drafting, other)
    assert (len(drafting.draws), other.slot.evaluated_tokens) == (2, PAGE + 1)


def test_an_optional_request_takes_from_closed_sessions_alone():
    rig = Rig(pages=20)
    idle, closed = idle_sessions(rig, 2, pages=10)
    rig.scheduler.cache.close(closed)
    fits = rig.ask(10 * PAGE, optional=True)
    rig.finish(fits)
    too_much = rig.ask(PAGE, optional=True)
    rig.finish(too_much)
    assert (fits.error, type(too_much.error)) == (None, MemoryBudgetError)
    assert holders([idle]) == [True]


def test_only_a_request_that_does_not_fit_alone_fails():
    rig = Rig(pages=10)
    too_long, next_one = rig.ask(11 * PAGE), rig.ask(10 * PAGE)
    rig.finish(too_long, next_one)
    assert (type(too_long.error), len(next_one.draws)) == (MemoryBudgetError, 1)


def test_a_blocked_request_that_fails_holds_nobody_up():
    rig = Rig(pages=20)
    rig.ask(15 * PAGE, reply=30)
    blocked, small = rig.ask(10 * PAGE), rig.ask(PAGE)
    rig.turn(3)
    blocked.fail(NumericError())
    rig.scheduler.abandon(blocked)
    rig.turn(3)
    assert len(small.draws) == 1


def test_a_request_survives_losing_what_was_reserved_for_it():
    rig = Rig(pages=20)
    idle_sessions(rig, 1, pages=10)
    request = rig.ask(10 * PAGE)
    rig.wait()
    rig.engine.budget -= 5  # as a second model's load would
    rig.finish(request)
    assert (len(request.draws), rig.engine.refusals) == (1, 1)


def test_a_long_prompts_pages_count_once_while_its_chunk_runs():
    rig = Rig(pages=100)
    (idle,) = idle_sessions(rig, 1, pages=10)
    rig.ask(80 * PAGE)
    rig.turn(lanes=[])
    reply = rig.ask(1, reply=100)
    rig.turn(100, lanes=["quick"])
    assert (len(reply.draws), holders([idle])) == (100, [True])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("grain", [PAGE, 1])
def test_any_crowd_finishes_within_the_budget(seed, grain):
    """A sequence cannot foresee that another will share its last page, and make it take a copy.
    So only where prefixes end inside pages may the engine refuse, which must do no harm."""
    chance, rig = random.Random(seed), Rig(pages=40)
    starts, requests = [rig.tokens(600) for _ in range(3)], {}
    for _ in range(150):
        if chance.random() < 0.25:
            start = chance.choice(starts)[: chance.randint(0, 600) // grain * grain]
            prompt, reply = start + rig.tokens(chance.randint(1, 200)), chance.randint(1, 60)
            request = rig.ask(prompt, reply, priority=chance.choice([0, 0, 0, 1]))
            requests[request] = len(prompt) + reply - 1
        elif requests and chance.random() < 0.3:
            request = chance.choice(list(requests))
            rig.scheduler.set_limit(request, chance.choice([0, requests[request]]), start=True)
        rig.turn(lanes=chance.choice([["quick"], ["quick", "long"], []]))
    for request, limit in requests.items():
        rig.scheduler.set_limit(request, limit, start=True)
    rig.finish(*requests)
    for request, limit in requests.items():
        assert [draw.token for draw in request.draws] == [*range(request.prompt.length, limit + 1)]
    assert rig.engine.refusals <= (grain == 1)
    assert rig.scheduler.cache.reserved.total == 0
