"""A stand-in for the native core, and a clock that only a test moves.

The engine has one kind of state, in pages that are shared and copied as the core's are. Its model
counts: the token that it draws is always the length of the sequence.
"""

import dataclasses
import math
from array import array
from collections import deque
from dataclasses import dataclass, field

from moe_sdk._base.concurrency import Clock
from moe_sdk._base.errors import MemoryBudgetError
from moe_sdk._native.protocol import (
    QUICK_STEP_TOKENS,
    Checkpoints,
    Done,
    Drafted,
    Draw,
    DrawRules,
    Evaluated,
    Failed,
    Left,
    StateBytes,
)
from moe_sdk._planner.placement import Footprint
from moe_sdk._scheduler.memory import Memory
from moe_sdk._scheduler.request import PromptMeter, Request, Slot
from moe_sdk._scheduler.scheduler import MOST_ENTRIES, Scheduler
from moe_sdk._scheduler.sequence_cache import SequenceCache
from moe_sdk._types.sampling import DEFAULT_SAMPLING

PAGE = 32
"""Tokens in a page, which takes one byte of the budget."""
STEP_TOKENS = 512
PASS_SECONDS = 0.010
RULES = DrawRules(
    sampling=DEFAULT_SAMPLING,
    reply_position=0,
    token_limit=1 << 30,
    top_logprobs=None,
    stop_tokens=frozenset(),
)


def pages_for(tokens):
    return math.ceil(tokens / PAGE)


class MockClock(Clock):
    time = 0.0

    def now(self):
        return self.time


@dataclass(eq=False)
class FakeSequence:
    tokens: list = field(default_factory=list)
    pages: list = field(default_factory=list)

    def cut_back(self, length):
        if length < len(self.tokens):
            del self.tokens[length:], self.pages[pages_for(length) :]

    def report(self, kind, entry, *rest):
        return kind(entry, len(self.tokens), Checkpoints(), len(self.pages) * PAGE, *rest)


class FakeStep:
    def __init__(self, engine, kind, entries, on_event):
        self.engine, self.kind, self.on_event = engine, kind, on_event
        self.entries = dict(enumerate(entries))
        self.repeats, self.weight = kind == "repeat", 1

    def set_limit(self, entry, length_limit):
        if entry in self.entries:
            self.entries[entry].length_limit = length_limit

    def set_weight(self, weight):
        self.weight = weight

    def finish(self):
        self.repeats = False

    def ready(self):
        return {
            index: entry
            for index, entry in self.entries.items()
            if 0 < len(entry.tokens) <= entry.length_limit - entry.first_position
        }

    def stage(self):
        for index, entry in self.ready().items():
            end = entry.first_position + len(entry.tokens) + len(entry.drafts)
            if not self.engine.take_pages(entry.sequence, max(end, entry.whole_length)):
                del self.entries[index]
                self.on_event(Failed(index, MemoryBudgetError("the budget is spent")))

    def run_pass(self):
        self.stage()
        ready = self.ready()
        if ready:
            self.engine.passes.append((self.kind, [len(e.tokens) for e in ready.values()]))
        for index, entry in list(self.entries.items()):
            if index in ready:
                self.commit(index, entry)
            elif self.kind == "long":
                del self.entries[index]
                self.on_event(entry.sequence.report(Left, index))
        if not (self.repeats and self.ready()):
            self.engine.steps.remove(self)
            self.on_event(Done())

    def commit(self, index, entry):
        sequence, draw = entry.sequence, None
        assert len(sequence.tokens) == entry.first_position
        sequence.tokens += entry.tokens
        for draft in entry.drafts:
            if draft != len(sequence.tokens):
                break
            sequence.tokens.append(draft)
            self.on_event(Drafted(index, Draw(draft)))
        if entry.rules is not None:
            draw = Draw(len(sequence.tokens))
        entry.first_position, entry.drafts = len(sequence.tokens), ()
        entry.tokens = [draw.token] if draw and not entry.masks else []
        self.on_event(sequence.report(Evaluated, index, draw, PASS_SECONDS))


class FakeEngine:
    """Calls only join a queue. `work` carries them out, and then runs one pass of each step."""

    def __init__(self, pages):
        self.budget, self.shared_pages = pages, set()
        self.calls, self.steps, self.sequences, self.callbacks = deque(), [], [], {}
        self.passes, self.refusals = [], 0

    def used_pages(self):
        held = [entry.sequence for step in self.steps for entry in step.entries.values()]
        return len({page for sequence in self.sequences + held for page in sequence.pages})

    def free_bytes(self):
        return self.budget - self.used_pages()

    def take_pages(self, sequence, length):
        last = len(sequence.tokens) // PAGE
        copies = last < len(sequence.pages) and sequence.pages[last] in self.shared_pages
        copies = copies and sum(sequence.pages[last] in each.pages for each in self.sequences) > 1
        new = max(pages_for(length) - len(sequence.pages), 0)
        if new + copies and new + copies > self.free_bytes():
            self.refusals += 1
            return False
        sequence.pages[last : last + copies] = [object()] * copies
        sequence.pages += [object() for _ in range(new)]
        return True

    def after_earlier_calls(self, callback):
        self.calls.append(callback)

    def after_events(self, callback):
        self.callbacks[callback] = None

    def work(self, lanes):
        while self.calls:
            self.calls.popleft()()
        for step in list(self.steps):
            if ("long" if step.kind == "long" else "quick") in lanes:
                step.run_pass()
        while self.callbacks:
            self.callbacks.popitem()[0]()


class FakeModel:
    is_open = True
    footprint = Footprint(
        **{each.name: 0 for each in dataclasses.fields(Footprint)}
        | {"page_bytes": 1, "page_tokens": PAGE},
    )

    def __init__(self, engine):
        self.engine = engine

    def create_sequence(self):
        self.engine.sequences.append(FakeSequence())
        return self.engine.sequences[-1]

    def share(self, sequence, source, length, on_event):
        def call():
            sequence.tokens = source.tokens[:length]
            sequence.pages = source.pages[: pages_for(length)]
            self.engine.shared_pages.update(sequence.pages)

        self.engine.calls.append(call)

    def truncate(self, sequence, length):
        self.engine.calls.append(lambda: sequence.cut_back(length))

    def release(self, sequence):
        self.engine.calls.append(lambda: self.engine.sequences.remove(sequence))

    def submit(self, kind, entries, on_event):
        most = STEP_TOKENS if kind == "long" else QUICK_STEP_TOKENS
        assert 0 < len(entries) <= MOST_ENTRIES
        assert sum(len(entry.tokens) + len(entry.drafts) for entry in entries) <= most
        step = FakeStep(self.engine, kind, entries, on_event)
        self.engine.calls.append(lambda: (self.engine.steps.append(step), step.stage()))
        return step

    def measure_growth(self, growth):
        held = pages_for(max(growth.length, growth.paged_length))
        wanted = pages_for(max(growth.end + growth.draft_count, growth.whole_length))
        copies = growth.shared_length > growth.length // PAGE * PAGE
        return StateBytes(max(wanted - held, 0) + copies)

    def spare_page_bytes(self):
        return 0

    def used_state_bytes(self):
        return self.engine.used_pages()

    def compact(self):
        pass


class AnyToken:
    """A guide that allows everything, and takes that long for each mask."""

    is_done = False

    def __init__(self, clock, seconds=0):
        self.clock, self.seconds = clock, seconds

    def redraws(self, token):
        return False

    def advance(self, tokens):
        pass

    def masks(self, drafts, seconds):
        self.clock.time += self.seconds
        return [bytearray(4)] * (len(drafts) + 1)


class Rig:
    """A scheduler on the fake engine, and the moves of the sessions that would use it."""

    def __init__(self, pages=10**6):
        self.engine, self.clock = FakeEngine(pages), MockClock()
        self.memory = Memory(self.engine, self.clock)
        self.scheduler = self.add_model()
        self._first_token = 10**6

    def add_model(self):
        cache = SequenceCache(FakeModel(self.engine), step_tokens=STEP_TOKENS, borrowable_bytes=0)
        return Scheduler(self.engine, self.clock, self.memory, cache, lambda: None)

    def tokens(self, count):
        """They share no prefix with any others."""
        self._first_token += 1
        return [self._first_token] * count

    def ask(self, prompt, reply=1, *, priority=0, slot=None, scheduler=None, **fields):
        """`prompt` is tokens or a length. The request starts at the next `run` or `turn`."""
        tokens = array("i", self.tokens(prompt) if isinstance(prompt, int) else prompt)
        slot = slot or Slot(priority=priority)
        request = Request(
            slot=slot, tokens=tokens, prompt=PromptMeter(len(tokens)), rules=RULES, **fields
        )
        scheduler = scheduler or self.scheduler
        scheduler.set_limit(request, len(tokens) + reply - 1)
        self.clock.call_soon(scheduler.run)
        return request

    def wait(self, seconds=0):
        """Lets time pass on the event loop alone."""
        self.clock.time += seconds
        while any(when <= self.clock.time for when in self.clock.timers.values()):
            self.clock.run_due()

    def turn(self, count=1, lanes=("quick", "long")):
        for _ in range(count):
            self.wait()
            self.clock.time += PASS_SECONDS
            self.engine.work(lanes)
            self.wait()

    def finish(self, *requests):
        """Runs until these have their tokens. Their readers then go, and leave them idle."""
        left = list(requests)
        for _ in range(10_000):
            self.turn()
            for request in [each for each in left if not each.is_runnable]:
                left.remove(request)
                self.scheduler.pause(request)
            if not left:
                return self.turn()
        raise AssertionError("the scheduler is stuck")
