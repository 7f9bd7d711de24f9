"""Carries a session's history to the engine, and the engine's tokens back into it.

A token is recorded and returned with no await in between, which is why no cancellation can lose
or repeat one. Tokens that ran ahead wait in the job for a resume that still wants them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import anyio.lowlevel
import anyio.to_thread

from moe_sdk._arguments import TokenArray
from moe_sdk._claims import Claim, Claims
from moe_sdk._engine.job import DrawRules, Job, PromptMeter, Tenant
from moe_sdk._engine.sequence import shared_length
from moe_sdk._engine.step import MOST_DRAFT_TOKENS
from moe_sdk._errors import ClosedError, ContextOverflowError, MoeError
from moe_sdk._history import History, Prompt, Tokenized, system_messages
from moe_sdk._loaded import LoadedModel
from moe_sdk._progress import Progress, ProgressCallback, report
from moe_sdk._reply import Token
from moe_sdk._speculation.protocol import Target, Verification
from moe_sdk._speculation.rounds import Rounds

# Covers an application that blocks the loop for several tokens' time; it is also the most work
# that is wasted when a reader walks away.
RUN_AHEAD_TOKENS = 8
# Checkpoints near a sequence's end are closer than this.
_MOST_TOKENS_TO_CATCH_UP = 128

Check = Callable[[], None]


class Driver:
    def __init__(self, model: LoadedModel, history: History, tenant: Tenant) -> None:
        self.model = model
        self.history = history
        self.tenant = tenant
        self.generated_tokens = 0
        self.rounds = Rounds()
        self._claims = Claims()
        self._job: Job | None = None
        self._meter = PromptMeter(self._evaluable_length())
        self._reported: tuple[int, int] | None = None
        self._closed = False

    def _evaluable_length(self) -> int:
        """A drawn token is evaluated only when the next is wanted."""
        return len(self.history.tokens) - self.history.accepted_reply.ends_with_draw

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the session is closed; open another with model.session()")
        self.model.native.check_open()

    def take_over(self) -> Claim:
        self.check_open()
        claim = self._claims.take_over()
        if self._job is not None and self._job.error is not None:
            self._drop_job()  # it failed while running ahead, and the cause may have passed
        self._pause()
        return claim

    def stop(self, claim: Claim | None = None) -> None:
        """Ends the current claim; if one is given, only when that is it."""
        if claim is None or self._claims.is_current(claim):
            self._claims.end_current()
            self._pause()

    def close(self) -> None:
        self._closed = True
        self._claims.revoke()
        self._drop_job()
        self.model.scheduler.states.leave(self.tenant)

    def discard(self) -> None:
        """Closes the session, and keeps none of its state for others."""
        self._drop_job()
        if self.tenant.sequence is not None:
            self.model.scheduler.states.release(self.tenant.sequence)
        self.close()

    def fork(self) -> "Driver":
        self.check_open()
        tenant = Tenant(priority=self.tenant.priority, shares=self.tenant.shares)
        self.model.scheduler.states.fork(self.tenant, tenant, self.history.tokens)
        return Driver(self.model, self.history.copy(), tenant)

    def rewind(self, length: int) -> None:
        self.check_open()
        self.history.check_rewind(length)
        self.take_over()
        if length < len(self.history.tokens):
            self._drop_job()
            self._meter = PromptMeter(*[min(self._meter.done, length)] * 2)
        self.history.rewind(length)

    def _missing_tokens(self, length: int) -> int:
        """How many would have to be evaluated for state of that length."""
        if (sequence := self.tenant.sequence) is None:
            return length
        shared = min(shared_length(sequence.tokens, self.history.tokens), length)
        return length - sequence.checkpoints.last_within(shared)

    async def catch_up(self) -> None:
        """Makes up for the checkpoint that tokens which ran ahead have displaced, if they have."""
        if not self.model.plan.checkpoint_tokens:
            return
        await self.model.core.flush()  # after which a fork knows what it got
        self.check_open()
        length = self._evaluable_length()
        if self.tenant.sequence and 0 < self._missing_tokens(length) <= _MOST_TOKENS_TO_CATCH_UP:
            job = self._job = self._new_job(self.history.tokens[:length], None)
            job.optional = True
            await self.model.scheduler.complete(
                job, length
            )  # if it fails, a restore evaluates them
            self.check_open()

    async def prepare(self, claim: Claim) -> None:
        """Tokenizes the edits, which brings out whatever is wrong with them."""
        self.check_open()
        if not claim.ended:
            with self._claims.waiting(claim, self._pause) as check:
                await self._accept_edits(claim, check)
            self.check_open()

    async def prefill(self, claim: Claim, on_progress: ProgressCallback | None) -> None:
        with self._claims.waiting(claim, self._pause) as check:
            await self._accept_edits(claim, check)
            if self.history.tokens and self._needs_prefill():
                job = self._job_for(None)
                self.model.scheduler.set_limit(job, len(job.tokens), start=False)
                await self._wait_for(job, check, on_progress)
        self.check_open()

    def _needs_prefill(self) -> bool:
        if self._meter.done < self._meter.length:
            return True
        # Tokens that ran ahead are worth more than the checkpoint that they displaced.
        has_draws = self._job is not None and self._job.is_placed and bool(self._job.draws)
        return not has_draws and self._missing_tokens(self._evaluable_length()) > 0

    async def next_token(self, claim: Claim) -> Token | None:
        """None once the stream has ended."""
        if claim.ended:
            await self.rounds.report(self.history.accepted_reply.options)
            await anyio.lowlevel.checkpoint()
            return None
        self.check_open()
        with self._claims.waiting(claim, self._pause) as check:
            await self.rounds.report(self.history.accepted_reply.options)
            check()
            reply = self.history.reply
            if self.history.edit_count:
                await self._accept_edits(claim, check)
            if reply.finish_reason is None:
                job = self._job_for(reply.rules())
                if reply.options.drafter is not None:
                    await self._draft(job, check)
                self._allow(job, for_next_token=True)
                await self._wait_for(job, check, reply.options.on_progress)
                token = self._deliver(job, claim)
                if not claim.ended:
                    self._allow(job)
                return token
            await anyio.lowlevel.checkpoint()
            claim.ended = True
        self.check_open()
        return None

    def _room(self) -> int:
        """For how many more tokens the reply has."""
        room = self.model.plan.context_length - len(self.history.tokens)
        tokens_left = self.history.reply.tokens_left
        return room if tokens_left is None else min(room, tokens_left)

    async def _draft(self, job: Job, check: Check) -> None:
        """A reply's first token comes without a draft, since nothing should delay it."""
        if job.rules is None or job.drafts or job.ended or not job.begun:
            return
        options, target = (
            self.history.reply.options,
            Target(model=self.model, tenant=self.tenant, rules=job.rules),
        )
        arguments = (options, target, self.history.tokens, self._room() - 1)
        if not self.rounds.drafts_now(options):
            await self.rounds.try_out(*arguments)
            check()
        elif not job.draws:
            drafts = await self.rounds.draft(*arguments)
            check()
            job.drafts = () if job.draws else drafts

    async def verify(self, claim: Claim, ids: tuple[int, ...]) -> Verification:
        tokens: list[Token] = []
        with self._claims.waiting(claim, self._pause) as check:
            reply = self.history.reply
            await self._accept_edits(claim, check)
            if reply.finish_reason is None:
                job = self._job_for(reply.rules())
                count = await self._draw_against(job, ids[: self._room()], check)
                self.rounds.forget()
                for index, draw in enumerate(job.draws.copy()):
                    drafted = index < min(count, len(ids)) and draw.token == ids[index]
                    job.draws[index] = replace(draw, drafted=drafted, proposed=(), seconds=0)
                while len(tokens) < count and not claim.ended:
                    tokens.append(self._deliver(job, claim))
                self.rounds.drafted_tokens += len(ids)
            self._pause()
        self.check_open()
        accepted = sum(token.drafted for token in tokens)
        return Verification(proposed=ids, accepted=accepted, tokens=tuple(tokens))

    async def _draw_against(self, job: Job, ids: tuple[int, ...], check: Check) -> int:
        """Draws up to the first token that is not the next of `ids`; returns how many that are."""
        room, count = self._room(), 0
        while True:
            if count == len(job.draws):
                if job.ended and job.error is None:
                    return count
                job.drafts = ids[count : min(count + MOST_DRAFT_TOKENS, room - 1)]
                self.model.scheduler.set_limit(job, len(job.tokens), start=False)
                await self._wait_for(job, check, None, draws=count + 1)
            count += 1
            if count in (room, len(ids) + 1) or job.draws[count - 1].token != ids[count - 1]:
                return count

    def _wants_preamble(self, prompt: Prompt) -> bool:
        """Only a checkpoint needs it, and finding it costs a second rendering."""
        history = self.history
        return bool(self.model.plan.checkpoint_tokens) and (
            not history.tokens
            or system_messages(prompt.messages) != system_messages(history.accepted_messages)
        )

    async def _tokenize(self, prompt: Prompt, check: Check) -> Tokenized:
        try:
            if prompt.is_quick:
                await anyio.lowlevel.checkpoint()
                tokenized = prompt.tokenize()
            else:
                tokenize = partial(prompt.tokenize, find_preamble=self._wants_preamble(prompt))
                tokenized = await anyio.to_thread.run_sync(tokenize, abandon_on_cancel=True)
        except (MoeError, ValueError):
            check()
            raise
        check()
        tokens, context_length = tokenized.tokens, self.model.plan.context_length
        if len(tokens) >= context_length:
            raise ContextOverflowError(
                f"the prompt has {len(tokens)} tokens, and a context of {context_length} must hold "
                "it and at least one token of the reply; shorten it, or load the model with a "
                "larger context_length or memory"
            )
        if not tokens:
            raise ValueError("the prompt has no tokens")
        return tokenized

    async def _accept_edits(self, claim: Claim, check: Check) -> None:
        history = self.history
        if not history.edit_count:
            await anyio.lowlevel.checkpoint()
            check()
            return
        prompt = history.prompt(history.edit_count)
        try:
            tokenized = await self._tokenize(prompt, check)
        except (MoeError, ValueError):
            await self._reject_edits(claim, check)
            raise
        self._drop_job()
        history.accept(prompt, tokenized)
        self._meter = PromptMeter(len(history.tokens))
        self._reported = None

    async def _refusal(self, edit_count: int, check: Check) -> Exception | None:
        """What is wrong with the first few edits on their own."""
        try:
            if edit_count:
                await self._tokenize(self.history.prompt(edit_count), check)
        except (MoeError, ValueError) as error:
            return error
        return None

    async def _reject_edits(self, claim: Claim, check: Check) -> None:
        """Removes the last edit or, if the others cannot stand without it either, all of them.

        A system message stays unless it is too long, though its template may want more after it.
        """
        kept = self.history.edit_count - 1
        if await self._refusal(kept, check):
            kept = min(kept, self.history.system_edit_count)
            if isinstance(await self._refusal(kept, check), ContextOverflowError):
                kept = 0
        self.history.keep_edits(kept)
        claim.ended = True  # or the stream would go on with the reply before the rejected prompt

    def _new_job(self, tokens: TokenArray, rules: DrawRules | None) -> Job:
        return Job(
            tenant=self.tenant,
            tokens=tokens,
            prompt=self._meter,
            reply_position=self.history.accepted_reply.first_position,
            preamble_length=self.history.preamble_length,
            rules=rules,
        )

    def _job_for(self, rules: DrawRules | None) -> Job:
        self.check_open()
        if self._job is None or self._job.rules != rules or (rules is None and self._job.ended):
            self._drop_job()
            self._job = self._new_job(self.history.tokens[:], rules)
        return self._job

    def _allow(self, job: Job, *, for_next_token: bool = False) -> None:
        ahead = RUN_AHEAD_TOKENS
        if self.rounds.drafts_now(self.history.reply.options):
            ahead = int(for_next_token)
        limit = len(self.history.tokens) + min(ahead, self._room()) - 1
        self.model.scheduler.set_limit(job, limit, start=not for_next_token)

    async def _wait_for(
        self, job: Job, check: Check, on_progress: ProgressCallback | None, *, draws: int = 1
    ) -> None:
        """Waits until the job has that many draws or has ended. It always lets other tasks run."""
        job.watched = on_progress is not None
        await self.model.scheduler.gather(job)
        while True:
            check()
            if on_progress is not None and job.progress not in (None, self._reported):
                done, total = self._reported = job.progress or (0, 0)
                await report(on_progress, Progress(stage="prefill", done=done, total=total))
            elif len(job.draws) >= draws or job.ended:
                break
            else:
                await job.changed.wait()
        self.check_open()
        if job.error is not None and len(job.draws) < draws:
            self._drop_job()  # so that a retry starts afresh
            raise job.error

    def _deliver(self, job: Job, claim: Claim) -> Token:
        history = self.history
        draw = job.draws.popleft()
        token = history.reply.deliver(draw, len(history.tokens), self.model.plan.context_length)
        history.tokens.append(token.id)
        self.generated_tokens += 1
        self.rounds.on_token(draw, token)
        claim.ended = token.finish_reason is not None
        if history.reply.finished:
            self._drop_job()
        elif claim.ended:
            self._pause()
        return token

    def _pause(self) -> None:
        if self._job is not None:
            self.model.scheduler.set_limit(self._job, 0)

    def _drop_job(self) -> None:
        if self._job is not None:
            self.model.scheduler.abandon(self._job)
            self.rounds.forget()
        self._job = None
