"""Carries a session's history to the engine, and the engine's tokens back into it.

A token is recorded and returned with no await in between, which is why no cancellation can lose
or repeat one. Tokens that ran ahead wait in the job for a resume that still wants them.
"""

from dataclasses import replace

import anyio.lowlevel

from moe_sdk._base.errors import ClosedError, MoeError
from moe_sdk._base.progress import ProgressCallback
from moe_sdk._conversation.history import History
from moe_sdk._conversation.tokenizing import accept_edits
from moe_sdk._generation.leases import Check, Claim, Claims
from moe_sdk._generation.speculation import Rounds
from moe_sdk._generation.target import Target
from moe_sdk._generation.work import Work
from moe_sdk._guidance.formats import check_choice
from moe_sdk._guidance.guide import make_guide
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._scheduler.request import Job, Tenant
from moe_sdk._scheduler.batch import MOST_DRAFT_TOKENS
from moe_sdk._types.drafter import Verification
from moe_sdk._types.reply import Token

# Covers an application that blocks the loop for several tokens' time; it is also the most work
# that is wasted when a reader walks away.
RUN_AHEAD_TOKENS = 8


class Driver:
    def __init__(self, model: LoadedModel, history: History, tenant: Tenant) -> None:
        self.model = model
        self.history = history
        self.tenant = tenant
        self.generated_tokens = 0
        self.rounds = Rounds()
        self._claims = Claims()
        self.work = Work(model, history, tenant, self.rounds.forget)
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the session is closed; open another with model.session()")
        self.model.native.check_open()

    def take_over(self) -> Claim:
        self.check_open()
        claim = self._claims.take_over()
        self.work.on_take_over()
        return claim

    def stop(self, claim: Claim | None = None) -> None:
        """Ends the current claim; if one is given, only when that is it."""
        if self.model.native.is_inherited:
            return
        if claim is None or self._claims.is_current(claim):
            self._claims.end_current()
            self.work.pause()

    def close(self) -> None:
        self._closed = True
        if self.model.native.is_inherited:
            return
        self._claims.revoke()
        self.work.drop_job()
        self.model.scheduler.states.leave(self.tenant)

    def discard(self) -> None:
        """Closes the session, and keeps none of its state for others."""
        self.work.drop_job()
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
            self.work.on_rewind(length)
        self.history.rewind(length)

    async def prepare(self, claim: Claim) -> None:
        """Tokenizes the edits, which brings out whatever is wrong with them."""
        self.check_open()
        if not claim.ended:
            with self._claims.waiting(claim, self.work.pause) as check:
                await self._compile(claim, check)
                await self._accept_edits(claim, check)
            self.check_open()

    async def prefill(self, claim: Claim, on_progress: ProgressCallback | None) -> None:
        with self._claims.waiting(claim, self.work.pause) as check:
            await self._accept_edits(claim, check)
            if self.history.tokens and self.work.needs_prefill():
                job = self.work.job_for(None)
                self.model.scheduler.set_limit(job, len(job.tokens), start=False)
                await self.work.wait_for(job, check, on_progress)
        self.check_open()

    async def next_token(self, claim: Claim) -> Token | None:
        """None once the stream has ended."""
        if claim.ended:
            await self.rounds.report()
            await anyio.lowlevel.checkpoint()
            return None
        self.check_open()
        with self._claims.waiting(claim, self.work.pause) as check:
            await self.rounds.report()
            check()
            reply = self.history.reply
            await self._compile(claim, check)
            if self.history.edit_count:
                await self._accept_edits(claim, check)
            if reply.finish_reason is None:
                job = await self._drawing_job(check)
                if reply.options.drafter is not None:
                    await self._draft(job, check)
                self._allow(job, for_next_token=True)
                await self.work.wait_for(job, check, reply.options.on_progress)
                token = self._deliver(job, claim)
                if not claim.ended:
                    self._allow(job)
                return token
            await anyio.lowlevel.checkpoint()
            claim.ended = True
        self.check_open()
        return None

    async def _draft(self, job: Job, check: Check) -> None:
        """A reply's first token comes without a draft, since nothing should delay it."""
        if job.rules is None or job.drafts or job.ended or not job.begun:
            return
        options = self.history.reply.options
        target = Target(model=self.model, tenant=self.tenant, rules=job.rules)
        arguments = (options, target, self.history.tokens, self.work.room() - 1)
        if not self.rounds.drafts_now(options):
            trial = await self.rounds.trial_draft(*arguments)
            check()
            self.rounds.compare(trial)
        elif not job.draws:
            drafts = await self.rounds.draft(*arguments)
            check()
            job.drafts = () if job.draws else drafts

    async def verify(self, claim: Claim, ids: tuple[int, ...]) -> Verification:
        tokens: list[Token] = []
        with self._claims.waiting(claim, self.work.pause) as check:
            reply = self.history.reply
            await self._compile(claim, check)
            await self._accept_edits(claim, check)
            if reply.finish_reason is None:
                job = await self._drawing_job(check)
                count = await self.work.draw_against(job, ids[: self.work.room()], check)
                self.rounds.forget()
                for index, draw in enumerate(job.draws.copy()):
                    drafted = index < min(count, len(ids)) and draw.token == ids[index]
                    job.draws[index] = replace(draw, drafted=drafted, proposed=(), seconds=0)
                while len(tokens) < count and not claim.ended:
                    tokens.append(self._deliver(job, claim))
                self.rounds.drafted_tokens += min(len(ids), max(count, MOST_DRAFT_TOKENS))
            self.work.pause()
        self.check_open()
        accepted = sum(token.drafted for token in tokens)
        return Verification(proposed=ids, accepted=accepted, tokens=tuple(tokens))

    async def _compile(self, claim: Claim, check: Check) -> None:
        """Before the edits are accepted, so that a bad format takes its prompt with it."""
        reply = self.history.reply
        if claim.is_prepared or reply.finished:
            return
        try:
            check_choice(reply.options.tool_choice, reply.tools)
            if (limits := reply.limits()) is not None and limits.needs_grammar:
                await self.model.grammars.matcher(limits.wanted, is_chat=reply.starts_message)
        except (MoeError, ValueError):
            check()
            claim.ended = True
            if not reply.has_draws:
                reply.set_options({"response_format": None, "tool_choice": None})
            if claim.prompt_edit is not None:
                self.history.keep_edits(claim.prompt_edit)
            raise
        check()
        claim.is_prepared = True

    async def _drawing_job(self, check: Check) -> Job:
        model, reply, guide = self.model, self.history.reply, None
        rules = reply.rules()
        if not self.work.has_job_for(rules) and (limits := reply.limits()) is not None:
            tokens = self.history.tokens[reply.first_position :]
            guide = await make_guide(model.assets, model.grammars, limits, reply.opening, tokens)
            check()
        return self.work.job_for(rules, guide)

    async def _accept_edits(self, claim: Claim, check: Check) -> None:
        if not self.history.edit_count:
            await anyio.lowlevel.checkpoint()
            check()
        while self.history.edit_count:
            try:
                await accept_edits(self.model, self.history, check)
            except (MoeError, ValueError):
                claim.ended = True  # or the stream would go on with the reply before that prompt
                raise
            self.work.on_new_prompt()

    def _allow(self, job: Job, *, for_next_token: bool = False) -> None:
        ahead = RUN_AHEAD_TOKENS
        if self.rounds.drafts_now(self.history.reply.options):
            ahead = int(for_next_token)
        limit = len(self.history.tokens) + min(ahead, self.work.room()) - 1
        self.model.scheduler.set_limit(job, limit, start=not for_next_token)

    def _deliver(self, job: Job, claim: Claim) -> Token:
        history = self.history
        draw = job.draws.popleft()
        token = history.reply.deliver(draw, len(history.tokens), self.model.plan.context_length)
        history.tokens.append(token.id)
        self.generated_tokens += 1
        self.rounds.on_token(draw, token, history.reply.options)
        claim.ended = token.finish_reason is not None
        if history.reply.finished:
            self.work.drop_job()
        elif claim.ended:
            self.work.pause()
        return token
