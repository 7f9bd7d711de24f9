"""Sessions that draft share steps, and a slow drafter delays only its own."""

import pytest

from tests.scheduler.fakes import PASS_SECONDS, Rig

TICK = 0.0005


class Reader:
    """Brings a draft of that length some time after each pass."""

    def __init__(self, rig, seconds, length):
        self.rig, self.seconds, self.length = rig, seconds, length
        self.request, self.due = rig.ask(1, drafting=True), None

    def act(self):
        request, now = self.request, self.rig.clock.time
        if request.is_runnable:
            return
        self.due = self.due or now + self.seconds
        if now >= self.due:
            self.due, first = None, len(request.tokens)
            request.drafts = tuple(range(first, first + self.length))
            self.rig.scheduler.set_limit(request, first, start=True)


def simulate(rig, readers, seconds):
    """The readers go on while a pass runs, as they do on the event loop."""
    pass_ends, end = None, rig.clock.time + seconds
    while rig.clock.time < end:
        rig.wait(TICK)
        for reader in readers:
            reader.act()
        if pass_ends is not None and rig.clock.time >= pass_ends:
            pass_ends = None
            rig.engine.work(["quick"])
        if pass_ends is None and rig.scheduler.batches:
            pass_ends = rig.clock.time + PASS_SECONDS


@pytest.mark.parametrize("count", [2, 5])
def test_sessions_that_start_out_of_phase_come_to_share_every_step(count):
    rig, readers = Rig(), []
    for number in range(count):
        readers.append(Reader(rig, TICK * (1 + number), length=4))
        simulate(rig, readers, 1.5 * PASS_SECONDS)
    simulate(rig, readers, 2 * PASS_SECONDS)
    rig.engine.passes.clear()
    simulate(rig, readers, 1)
    assert {len(tokens) for _, tokens in rig.engine.passes} == {count}
    assert len(rig.engine.passes) > 70


def test_a_drafter_with_nothing_to_propose_keeps_up_with_a_plain_reply():
    rig = Rig()
    plain, reader = rig.ask(1, 10**5), Reader(rig, TICK, length=0)
    simulate(rig, [reader], 1)
    assert len(reader.request.draws) == len(plain.draws) > 80


@pytest.mark.parametrize("length", [0, 4])
def test_a_slow_drafter_delays_only_its_own_session(length):
    def passes(*others):
        rig = Rig()
        readers = [Reader(rig, seconds, length) for seconds in (TICK, *others)]
        simulate(rig, readers, 2)
        return len(readers[0].request.draws) / (length + 1)

    assert passes(0.030) >= 0.9 * passes()


def test_a_reader_that_goes_away_is_not_waited_for():
    rig = Rig()
    gone, other = rig.ask(1, drafting=True), rig.ask(1, drafting=True)
    rig.turn()
    rig.scheduler.set_limit(other, 2, start=True)
    assert not rig.scheduler.batches
    rig.scheduler.pause(gone)
    rig.wait()
    assert other in rig.scheduler.batches["quick"]


def test_a_draft_stands_up_to_its_first_wrong_token():
    rig = Rig()
    request = rig.ask(3, drafting=True)
    rig.turn()
    request.drafts = (4, 5, 99, 7)
    rig.scheduler.set_limit(request, 4, start=True)
    rig.turn()
    draws = [(draw.token, draw.drafted) for draw in request.draws]
    assert draws == [(3, False), (4, True), (5, True), (6, False)]
    assert request.draws[1].proposed == (4, 5, 99, 7)
