"""Carries a session's history to the scheduler, and the drawn tokens back into it.

A session has one request at a time. A token is recorded and returned with no await in between,
which is why no cancellation can lose or repeat one. Tokens that ran ahead wait in the request for a
resume that still wants them.
"""

import functools
import weakref

import anyio.lowlevel

from moe_sdk._base.errors import ClosedError, MoeError
from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.history import History
from moe_sdk._conversation.reply_builder import ReplyBuilder
from moe_sdk._conversation.tokenizing import accept_edits
from moe_sdk._generation import readouts
from moe_sdk._generation.leases import Check, Lease, Leases
from moe_sdk._generation.speculation import Speculator, Target
from moe_sdk._generation.steering import Steering
from moe_sdk._guidance.formats import check_choice
from moe_sdk._guidance.guide import Guide, make_guide
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._native.protocol import MOST_DRAFT_TOKENS, DrawRules
from moe_sdk._scheduler.request import PromptMeter, Request, Slot
from moe_sdk._types.drafter import Verification
from moe_sdk._types.reply import Token
from moe_sdk._types.tokens import common_prefix_length

# Covers an application that blocks the loop for several tokens' time; it is also the most work
# that is wasted when a reader walks away.
RUN_AHEAD_TOKENS = 8
# Checkpoints near a sequence's end are closer than this.
_MOST_TOKENS_TO_CATCH_UP = 128


def _is_resting(reference: "weakref.ref[Request]", leases: Leases) -> bool:
    request = reference()
    return request is None or request.ended or not (request.is_runnable or leases.is_awaited)


class Generator:
    def __init__(self, model: LoadedModel, history: History, slot: Slot) -> None:
        self.model = model
        self.history = history
        self.slot = slot
        self.speculator = Speculator()
        self.generated_tokens = 0
        self._scheduler = model.scheduler
        self._leases = Leases()
        self._request: Request | None = None
        self._steering: Steering | None = None
        self._meter = PromptMeter(self._evaluable_length())
        self._reported_progress: tuple[int, int] | None = None
        self._closed = False

    def __del__(self) -> None:
        if hasattr(self, "_scheduler"):  # Ctrl-C can come before __init__ has set it
            self._scheduler.cache.dropped.append(self.slot)

    # The session's lifetime, and who may use it.

    @property
    def is_open(self) -> bool:
        return not self._closed and self.model.native.is_open

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the session is closed; open another with model.session()")
        self.model.native.check_open()

    def take_over(self) -> Lease:
        self.check_open()
        lease = self._leases.take_over()
        if self._request is not None and self._request.error is not None:
            self._drop_request()  # it failed while running ahead, and the cause may have passed
        elif self._request is not None:
            self._request.drafts = ()
        self._pause()
        return lease

    def stop(self, lease: Lease | None = None) -> None:
        """Ends that lease, or the current one, unless a later one has come. For any thread."""
        engine, lease = self.model.native.engine, lease or self._leases.current

        def end() -> None:
            if lease is not None and lease is self._leases.current:
                self._leases.end_current()
                self._pause()

        if not engine.is_inherited:
            engine.loop.run_or_post(end)

    def close(self) -> None:
        """For any thread."""

        def release() -> None:
            self._leases.revoke()
            self._drop_request()
            self._scheduler.cache.close(self.slot)

        self._closed = True
        if not self.model.native.engine.is_inherited:
            self.model.native.engine.loop.run_or_post(release)

    def discard(self) -> None:
        """Closes the session, and keeps none of its state for others."""
        self._drop_request()
        if self.slot.sequence is not None:
            self._scheduler.cache.release(self.slot.sequence)
        self.close()

    def fork(self) -> "Generator":
        self.check_open()
        slot = self._scheduler.cache.fork(self.slot, self.history.tokens)
        return Generator(self.model, self.history.copy(), slot)

    def rewind(self, length: int) -> None:
        self.check_open()
        self.history.check_rewind(length)
        self.take_over()
        if length < len(self.history.tokens):
            self._drop_request()
            done = min(self._meter.done, length)
            self._meter = PromptMeter(done, done, reused=done)
        self.history.rewind(length)

    # What the session's awaited calls do.

    async def prepare(self, lease: Lease) -> None:
        """Tokenizes the edits, which brings out whatever is wrong with them."""
        self.check_open()
        if not lease.ended:
            with self._leases.waiting(lease, self._pause) as check:
                await self._compile_grammar(lease, check)
                await self._accept_edits(lease, check)
            self.check_open()

    async def prefill(self, lease: Lease, on_progress: ProgressCallback | None) -> None:
        with self._leases.waiting(lease, self._pause) as check:
            await self._accept_edits(lease, check)
            if self.history.tokens and self._needs_prefill():
                request = self._reusable_request(None) or self._new_request(self.history.tokens[:])
                self._scheduler.set_limit(request, len(request.tokens))
                await self._wait_for(request, check, on_progress)
        self.check_open()

    async def next_token(self, lease: Lease) -> Token | None:
        """None once the stream has ended."""
        if lease.ended:
            await self.speculator.report()
            await anyio.lowlevel.checkpoint()
            return None
        self.check_open()
        with self._leases.waiting(lease, self._pause) as check:
            await self.speculator.report()
            check()
            reply = self.history.reply
            await self._compile_grammar(lease, check)
            if self.history.edit_count:
                await self._accept_edits(lease, check)
            if reply.finish_reason is None:
                request = await self._drawing_request(check)
                if reply.options.drafter is not None:
                    await self._draft(request, check)
                self._set_limit(request, wants_token=True)
                await self._wait_for_draws(request, check, reply.options.on_progress)
                token = self._deliver(request, lease)
                if not lease.ended:
                    self._set_limit(request, wants_token=False)
                return token
            await anyio.lowlevel.checkpoint()
            lease.ended = True
        self.check_open()
        return None

    async def verify(self, lease: Lease, ids: tuple[int, ...]) -> Verification:
        tokens: list[Token] = []
        with self._leases.waiting(lease, self._pause) as check:
            reply = self.history.reply
            await self._compile_grammar(lease, check)
            await self._accept_edits(lease, check)
            if reply.finish_reason is None:
                request = await self._drawing_request(check)
                count = await self._draw_against(request, ids[: self._room()], check)
                self.speculator.forget()
                for index, draw in enumerate(request.draws):
                    draw.drafted = index < min(count, len(ids)) and draw.token == ids[index]
                    draw.proposed, draw.seconds = (), 0
                while len(tokens) < count and not lease.ended:
                    tokens.append(self._deliver(request, lease))
                self.speculator.drafted_tokens += min(len(ids), max(count, MOST_DRAFT_TOKENS))
            self._pause()
        self.check_open()
        accepted = sum(token.drafted for token in tokens)
        return Verification(proposed=ids, accepted=accepted, tokens=tuple(tokens))

    async def score(self, candidates: readouts.Texts) -> list[float]:
        """For a fork, which it changes."""
        history = self.history
        if history.is_chat and history.reply.finished:
            history.add_messages([], replace=False)
        elif not (history.is_chat or history.edits):
            history.append(history.tokens[:0])  # which cuts a stop string off
        while history.edit_count:
            await accept_edits(self.model, history, self.model.native.check_open)
        return await readouts.scores(self.model, history, self.slot, candidates)

    async def catch_up(self) -> None:
        """Before a save: evaluates the last few tokens again if their checkpoint has gone."""
        if not self.model.plan.checkpoint_tokens:
            return
        await self.model.native.engine.flush()  # after which a fork knows what it got
        self.model.native.check_open()
        length = self._evaluable_length()
        if self.slot.sequence and 0 < self._missing_tokens(length) <= _MOST_TOKENS_TO_CATCH_UP:
            request = self._new_request(self.history.tokens[:length])
            request.optional = True
            await self._scheduler.complete(request, length)
            self.model.native.check_open()

    # The prompt.

    async def _compile_grammar(self, lease: Lease, check: Check) -> None:
        """It runs before the edits are accepted, so that a bad format takes its prompt with it."""
        reply = self.history.reply
        if lease.is_prepared or reply.finished:
            return
        try:
            check_choice(reply.options.tool_choice, reply.tools)
            if (constraints := reply.constraints()) is not None and constraints.grammar:
                await self.model.grammars.compiled(
                    constraints.grammar, is_chat=reply.starts_message
                )
        except (MoeError, ValueError):
            check()
            self._refuse(lease, reply)
            if not reply.has_draws:
                reply.set_options({"response_format": None, "tool_choice": None})
            if lease.prompt_edit is not None:
                self.history.keep_edits(lease.prompt_edit)
            raise
        check()
        lease.is_prepared = True

    async def _accept_edits(self, lease: Lease, check: Check) -> None:
        if not self.history.edit_count:
            await anyio.lowlevel.checkpoint()
            check()
        while self.history.edit_count:
            reply = self.history.reply
            try:
                await accept_edits(self.model, self.history, check)
            except (MoeError, ValueError):
                self._refuse(lease, reply)
                raise
            self._drop_request()
            self._meter, self._reported_progress = PromptMeter(len(self.history.tokens)), None

    def _refuse(self, lease: Lease, reply: ReplyBuilder) -> None:
        lease.ended = True  # or the stream would go on with the reply before that prompt
        if self.model.script is not None and not reply.has_draws:
            self.model.script.give_back(reply)

    def _evaluable_length(self) -> int:
        """A drawn token is evaluated only when the next is wanted."""
        return len(self.history.tokens) - self.history.accepted_reply.ends_with_draw

    def _missing_tokens(self, length: int) -> int:
        """How many tokens would have to be evaluated for state of that length."""
        if (sequence := self.slot.sequence) is None:
            return length
        common = min(common_prefix_length(sequence.tokens, self.history.tokens), length)
        return length - sequence.last_checkpoint(common)

    def _needs_prefill(self) -> bool:
        if self._meter.done < self._meter.length:
            return True
        # Tokens that ran ahead are worth more than the checkpoint that they displaced.
        ran_ahead = self._request and self._request.is_placed and self._request.draws
        return not ran_ahead and self._missing_tokens(self._evaluable_length()) > 0

    # The request.

    def _reusable_request(self, rules: DrawRules | None) -> Request | None:
        self.model.native.check_open()
        request = self._request
        is_spent = request is None or request.rules != rules or (rules is None and request.ended)
        return None if is_spent else request

    def _new_request(self, tokens: TokenArray, rules: DrawRules | None = None) -> Request:
        self._drop_request()
        self._request = Request(
            slot=self.slot,
            tokens=tokens,
            prompt=self._meter,
            reply_position=self.history.accepted_reply.first_position,
            preamble_length=self.history.preamble_length,
            rules=rules,
        )
        if rules is not None and rules.processor is not None:
            self._steering = Steering(self.model, self._request, rules)
        return self._request

    async def _guide(self, tokens: TokenArray, check: Check) -> Guide | None:
        """For the reply, at the end of these tokens. A step under way may add to them meanwhile."""
        model, reply, length = self.model, self.history.reply, len(tokens)
        if (constraints := reply.constraints()) is None:
            return None
        drawn = tokens[reply.first_position :]
        guide = await make_guide(model.assets, model.grammars, constraints, reply.opening, drawn)
        check()
        model.native.check_open()
        guide.advance(tokens[length:])
        return guide

    async def _drawing_request(self, check: Check) -> Request:
        reply = self.history.reply
        if (request := self._reusable_request(reply.rules())) is None:
            guide = await self._guide(self.history.tokens, check)
            request = self._new_request(self.history.tokens[:], reply.rules())
        elif request.guide is not None and request.guide.is_released and not request.ended:
            guide = await self._guide(request.tokens, check)
        else:
            return request
        if guide is not None:
            guide.is_resting = functools.partial(_is_resting, weakref.ref(request), self._leases)
        request.guide = guide
        if (script := self.model.script) is not None:
            drawn = [token.id for token in reply.tokens] + [draw.token for draw in request.draws]
            try:
                request.guide = script.guide(reply, drawn, guide)
            except MoeError:
                self._drop_request()
                raise
        return request

    def _room(self) -> int:
        """How many more tokens the reply may have."""
        room = self.model.plan.context_length - len(self.history.tokens)
        tokens_left = self.history.reply.tokens_left
        return room if tokens_left is None else min(room, tokens_left)

    def _set_limit(self, request: Request, *, wants_token: bool) -> None:
        request.drafting = self.speculator.drafts_now(self.history.reply.options)
        if self._steering is not None:
            if not (wants_token or request.drafting or request.draws):
                self._steering.evaluate(start=True)
            return
        ahead = int(wants_token) if request.drafting else RUN_AHEAD_TOKENS
        limit = len(self.history.tokens) + min(ahead, self._room()) - 1
        self._scheduler.set_limit(request, limit, start=not wants_token)

    async def _wait_for_draws(
        self, request: Request, check: Check, on_progress: ProgressCallback | None, count: int = 1
    ) -> None:
        if (steering := self._steering) is None:
            return await self._wait_for(request, check, on_progress, count)
        while len(request.draws) < count and not request.ended:
            steering.evaluate(start=False)
            await self._wait_for(steering.evaluation, check, on_progress)
            await steering.draw(check)
        self.model.native.check_open()
        return None

    async def _wait_for(
        self, request: Request, check: Check, on_progress: ProgressCallback | None, draws: int = 1
    ) -> None:
        """Waits until the request has that many draws or has ended. Other tasks always run."""
        request.reports_progress = on_progress is not None
        await self._scheduler.run_after_other_tasks()
        while True:
            check()
            if on_progress is not None and request.progress not in (None, self._reported_progress):
                done, total = self._reported_progress = request.progress or (0, 0)
                await report(on_progress, Progress(stage="prefill", done=done, total=total))
            elif len(request.draws) >= draws or request.ended:
                break
            else:
                await request.changed.wait()
        self.model.native.check_open()
        if request.error is not None and len(request.draws) < draws:
            self._drop_request()  # so that a retry starts afresh
            raise request.error

    def _deliver(self, request: Request, lease: Lease) -> Token:
        history, draw, position = self.history, request.draws[0], len(self.history.tokens)
        cached = min(self._meter.reused, position)
        token = history.reply.deliver(draw, position, self.model.plan.context_length, cached)
        request.draws.popleft()  # only now, since a stop function may have raised
        history.tokens.append(token.id)
        self.generated_tokens += 1
        self.speculator.on_token(draw, token, history.reply.options)
        lease.ended = token.finish_reason is not None
        if history.reply.finished:
            self._drop_request()
        elif lease.ended:
            self._pause()
        return token

    def _pause(self) -> None:
        if (request := self._steering.evaluation if self._steering else self._request) is not None:
            self._scheduler.pause(request)

    def _drop_request(self) -> None:
        if self._steering is not None:
            self._scheduler.abandon(self._steering.evaluation)
        if self._request is not None:
            self._scheduler.abandon(self._request)
            self.speculator.forget()
        self._request = self._steering = None

    # Drafts.

    async def _draft(self, request: Request, check: Check) -> None:
        """A reply's first token comes without a draft, since nothing should delay it."""
        if request.rules is None or request.drafts or request.ended or not request.started:
            return
        options = self.history.reply.options
        target = Target(model=self.model, slot=self.slot, rules=request.rules)
        arguments = (options, target, self.history.tokens, self._room() - 1)
        if not self.speculator.drafts_now(options):
            trial = await self.speculator.trial_draft(*arguments)
            check()
            self.speculator.compare(trial)
        elif not (request.draws or (self._steering and self._steering.has_logits)):
            drafts = await self.speculator.draft(*arguments)
            check()
            request.drafts = () if request.draws else drafts

    async def _draw_against(self, request: Request, ids: tuple[int, ...], check: Check) -> int:
        """Draws up to the first token that differs from `ids`, and returns how many it drew."""
        room, count, request.drafting = self._room(), 0, False
        while True:
            if count == len(request.draws):
                if request.ended and request.error is None:
                    return count
                request.drafts = ids[count : min(count + MOST_DRAFT_TOKENS, room - 1)]
                if self._steering is None:
                    self._scheduler.set_limit(request, len(request.tokens))
                await self._wait_for_draws(request, check, None, count + 1)
            count += 1
            if count in (room, len(ids) + 1) or request.draws[count - 1].token != ids[count - 1]:
                return count
