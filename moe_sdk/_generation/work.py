"""The one job that a session has in the engine, and the waiting for it."""

from collections.abc import Callable

from moe_sdk._base.progress import Progress, ProgressCallback, report
from moe_sdk._base.validate import TokenArray
from moe_sdk._conversation.history import History
from moe_sdk._generation.leases import Check
from moe_sdk._loader.resources import LoadedModel
from moe_sdk._scheduler.request import DrawRules, Guide, Job, PromptMeter, Tenant
from moe_sdk._scheduler.sequence import shared_length
from moe_sdk._scheduler.batch import MOST_DRAFT_TOKENS

# Checkpoints near a sequence's end are closer than this.
_MOST_TOKENS_TO_CATCH_UP = 128


class Work:
    def __init__(
        self, model: LoadedModel, history: History, tenant: Tenant, on_drop: Callable[[], None]
    ) -> None:
        self._model = model
        self._history = history
        self._tenant = tenant
        self._on_drop = on_drop
        self._job: Job | None = None
        self._meter = PromptMeter(self._evaluable_length())
        self._reported: tuple[int, int] | None = None

    def on_new_prompt(self) -> None:
        self.drop_job()
        self._meter = PromptMeter(len(self._history.tokens))
        self._reported = None

    def on_rewind(self, length: int) -> None:
        self.drop_job()
        self._meter = PromptMeter(*[min(self._meter.done, length)] * 2)

    def on_take_over(self) -> None:
        if self._job is not None and self._job.error is not None:
            self.drop_job()  # it failed while running ahead, and the cause may have passed
        elif self._job is not None:
            self._job.drafts = ()
        self.pause()

    def _evaluable_length(self) -> int:
        """A drawn token is evaluated only when the next is wanted."""
        return len(self._history.tokens) - self._history.accepted_reply.ends_with_draw

    def _missing_tokens(self, length: int) -> int:
        """How many would have to be evaluated for state of that length."""
        if (sequence := self._tenant.sequence) is None:
            return length
        shared = min(shared_length(sequence.tokens, self._history.tokens), length)
        return length - sequence.checkpoints.last_within(shared)

    def needs_prefill(self) -> bool:
        if self._meter.done < self._meter.length:
            return True
        # Tokens that ran ahead are worth more than the checkpoint that they displaced.
        has_draws = self._job is not None and self._job.is_placed and bool(self._job.draws)
        return not has_draws and self._missing_tokens(self._evaluable_length()) > 0

    def room(self) -> int:
        """For how many more tokens the reply has."""
        room = self._model.plan.context_length - len(self._history.tokens)
        tokens_left = self._history.reply.tokens_left
        return room if tokens_left is None else min(room, tokens_left)

    def _new_job(self, tokens: TokenArray, rules: DrawRules | None) -> Job:
        return Job(
            tenant=self._tenant,
            tokens=tokens,
            prompt=self._meter,
            reply_position=self._history.accepted_reply.first_position,
            preamble_length=self._history.preamble_length,
            rules=rules,
        )

    def has_job_for(self, rules: DrawRules | None) -> bool:
        job = self._job
        return job is not None and job.rules == rules and not (rules is None and job.ended)

    def job_for(self, rules: DrawRules | None, guide: Guide | None = None) -> Job:
        """`guide` is for the job, if a new one is needed."""
        self._model.native.check_open()
        if self._job is None or not self.has_job_for(rules):
            self.drop_job()
            self._job = self._new_job(self._history.tokens[:], rules)
            self._job.guide = guide
        return self._job

    async def wait_for(
        self, job: Job, check: Check, on_progress: ProgressCallback | None, *, draws: int = 1
    ) -> None:
        """Waits until the job has that many draws or has ended. It always lets other tasks run."""
        job.watched = on_progress is not None
        await self._model.scheduler.gather(job)
        while True:
            check()
            if on_progress is not None and job.progress not in (None, self._reported):
                done, total = self._reported = job.progress or (0, 0)
                await report(on_progress, Progress(stage="prefill", done=done, total=total))
            elif len(job.draws) >= draws or job.ended:
                break
            else:
                await job.changed.wait()
        self._model.native.check_open()
        if job.error is not None and len(job.draws) < draws:
            self.drop_job()  # so that a retry starts afresh
            raise job.error

    async def draw_against(self, job: Job, ids: tuple[int, ...], check: Check) -> int:
        """Draws up to the first token that is not the next of `ids`; returns how many that are."""
        room, count = self.room(), 0
        while True:
            if count == len(job.draws):
                if job.ended and job.error is None:
                    return count
                job.drafts = ids[count : min(count + MOST_DRAFT_TOKENS, room - 1)]
                self._model.scheduler.set_limit(job, len(job.tokens), start=False)
                await self.wait_for(job, check, None, draws=count + 1)
            count += 1
            if count in (room, len(ids) + 1) or job.draws[count - 1].token != ids[count - 1]:
                return count

    async def catch_up(self) -> None:
        """Makes up for the checkpoint that tokens which ran ahead have displaced, if they have."""
        if not self._model.plan.checkpoint_tokens:
            return
        await self._model.core.flush()  # after which a fork knows what it got
        self._model.native.check_open()
        length = self._evaluable_length()
        if self._tenant.sequence and 0 < self._missing_tokens(length) <= _MOST_TOKENS_TO_CATCH_UP:
            job = self._job = self._new_job(self._history.tokens[:length], None)
            job.optional = True
            await self._model.scheduler.complete(job, length)
            self._model.native.check_open()

    def pause(self) -> None:
        if self._job is not None:
            self._model.scheduler.set_limit(self._job, 0)

    def drop_job(self) -> None:
        if self._job is not None:
            self._model.scheduler.abandon(self._job)
            self._on_drop()
        self._job = None
