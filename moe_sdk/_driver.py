"""Carries a session's history to the engine, and the engine's tokens back into it.

A token is recorded and returned with no await in between, which is why no cancellation can lose
or repeat one. Tokens that ran ahead wait in the job for a resume that still wants them.
"""

from array import array
from collections.abc import Callable

import anyio.lowlevel
import anyio.to_thread

from moe_sdk._arguments import TokenArray
from moe_sdk._claims import Claim, Claims
from moe_sdk._engine.job import DrawRules, Job, PromptMeter, Sequence
from moe_sdk._errors import ClosedError, ContextOverflowError, MemoryBudgetError, MoeError
from moe_sdk._history import History, Prompt
from moe_sdk._loaded import LoadedModel
from moe_sdk._progress import Progress, ProgressCallback, report
from moe_sdk._reply import Token

# Covers an application that blocks the loop for several tokens' time; it is also the most work
# that is wasted when a reader walks away.
RUN_AHEAD_TOKENS = 8

Check = Callable[[], None]


class Driver:
    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.history = History(model.assets)
        self.sequence = Sequence()
        self.generated_tokens = 0
        self._claims = Claims()
        self._job: Job | None = None
        self._meter = PromptMeter(0)
        self._reported = -1
        self._closed = False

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
        self.sequence.release()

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
            if self._meter.counted != self._meter.length and self.history.tokens:
                job = self._job_for(None)
                self.model.scheduler.set_limit(job, len(job.tokens))
                await self._wait_for(job, check, on_progress)
        self.check_open()

    async def next_token(self, claim: Claim) -> Token | None:
        """None once the stream has ended."""
        if claim.ended:
            await anyio.lowlevel.checkpoint()
            return None
        self.check_open()
        with self._claims.waiting(claim, self._pause) as check:
            reply = self.history.reply
            if self.history.edit_count:
                await self._accept_edits(claim, check)
            if reply.finish_reason is None:
                job = self._job_for(reply.rules())
                self._allow(job)
                await self._wait_for(job, check, reply.options.on_progress)
                return self._deliver(job, claim)
            await anyio.lowlevel.checkpoint()
            claim.ended = True
        self.check_open()
        return None

    async def _tokenize(self, prompt: Prompt, check: Check) -> tuple[TokenArray, int]:
        try:
            if prompt.is_quick:
                await anyio.lowlevel.checkpoint()
                tokens, reply_position = prompt.tokenize()
            else:
                tokens, reply_position = await anyio.to_thread.run_sync(
                    prompt.tokenize, abandon_on_cancel=True
                )
        except (MoeError, ValueError):
            check()
            raise
        check()
        context_length = self.model.plan.context_length
        if len(tokens) >= context_length:
            raise ContextOverflowError(
                f"the prompt has {len(tokens)} tokens, and a context of {context_length} must hold "
                "it and at least one token of the reply; shorten it, or load the model with a "
                "larger context_length or memory"
            )
        if not tokens:
            raise ValueError("the prompt has no tokens")
        return tokens, reply_position

    async def _accept_edits(self, claim: Claim, check: Check) -> None:
        history = self.history
        if not history.edit_count:
            await anyio.lowlevel.checkpoint()
            check()
            return
        prompt = history.prompt(history.edit_count)
        try:
            tokens, reply_position = await self._tokenize(prompt, check)
        except (MoeError, ValueError):
            await self._reject_edits(claim, check)
            raise
        self._drop_job()
        history.accept(prompt, tokens, reply_position)
        self._meter = PromptMeter(len(tokens))
        self._reported = -1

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

    def _job_for(self, rules: DrawRules | None) -> Job:
        self.check_open()
        if self._job is None or self._job.rules != rules:
            self._drop_job()
            tokens = array("i", self.history.tokens)
            self._job = Job(sequence=self.sequence, tokens=tokens, prompt=self._meter, rules=rules)
        return self._job

    def _allow(self, job: Job) -> None:
        length = len(self.history.tokens)
        tokens_left = self.history.reply.tokens_left
        ahead = min(
            RUN_AHEAD_TOKENS,
            RUN_AHEAD_TOKENS if tokens_left is None else tokens_left,
            self.model.plan.context_length - length,
        )
        self.model.scheduler.set_limit(job, length + ahead - 1)

    async def _wait_for(self, job: Job, check: Check, on_progress: ProgressCallback | None) -> None:
        """Waits until the job has a token or has ended. It always lets other tasks run."""
        if job.draws or job.ended:
            await anyio.lowlevel.checkpoint()
        while True:
            check()
            done = self._meter.counted
            if on_progress is not None and done is not None and done > self._reported:
                self._reported = done
                await report(
                    on_progress, Progress(stage="prefill", done=done, total=self._meter.length)
                )
            elif job.draws or job.ended:
                break
            else:
                await job.changed.wait()
        self.check_open()
        if job.error is not None and not job.draws:
            self._drop_job()  # so that a retry starts afresh
            if isinstance(job.error, MemoryBudgetError):
                self.sequence.release()  # or it would starve the sessions that do fit
            raise job.error

    def _deliver(self, job: Job, claim: Claim) -> Token:
        history = self.history
        draw = job.draws.popleft()
        token = history.reply.deliver(draw, len(history.tokens), self.model.plan.context_length)
        history.tokens.append(token.id)
        self.generated_tokens += 1
        claim.ended = token.finish_reason is not None
        if history.reply.finished:
            self._drop_job()
        else:
            self._allow(job)
        return token

    def _pause(self) -> None:
        if self._job is not None:
            self.model.scheduler.set_limit(self._job, 0)

    def _drop_job(self) -> None:
        if self._job is not None:
            self.model.scheduler.abandon(self._job)
        self._job = None
