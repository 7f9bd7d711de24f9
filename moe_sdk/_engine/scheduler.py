"""Keeps the engine busy with the jobs of one model, which share steps.

One step is in flight at a time. While every job in it only decodes, it repeats natively up to
each job's length limit, so a busy event loop does not idle the engine. Nothing here awaits: it
runs inside the calls that change a job and the events that the engine sends.
"""

from moe_sdk._engine.job import Job
from moe_sdk._engine.native_model import NativeModel
from moe_sdk._engine.policy import Demand, share_step
from moe_sdk._engine.step import Step
from moe_sdk._errors import MoeError


class Scheduler:
    def __init__(self, model: NativeModel, step_tokens: int) -> None:
        self._model = model
        self._step_tokens = step_tokens
        # Only runnable jobs are held, so a session that is dropped can be freed.
        self._queue: dict[Job, None] = {}
        self._step: Step | None = None

    def set_limit(self, job: Job, length_limit: int) -> None:
        """Lets a job run until it has more than `length_limit` tokens."""
        job.length_limit = length_limit
        if job.runnable:
            self._queue[job] = None
        else:
            self._queue.pop(job, None)
        if self._step is None:
            self._submit()
        elif job in self._step:
            self._step.update_limit(job)
        elif job.runnable:
            self._step.finish()

    def abandon(self, job: Job) -> None:
        job.ended = True
        self.set_limit(job, 0)
        if self._step is not None and job in self._step:
            self._step.finish()  # it holds the job's sequence

    def fail_all(self, error: MoeError) -> None:
        jobs, self._queue = [*self._queue, *(self._step or ())], {}
        for job in jobs:
            job.fail(type(error)(*error.args))
            self.abandon(job)

    def _submit(self) -> None:
        jobs = [job for job in self._queue if job.runnable]
        self._queue = dict.fromkeys(jobs)
        demands = [
            Demand(len(job.tokens) - job.resume_position(), job.sequence.priority) for job in jobs
        ]
        shares = share_step(demands, self._step_tokens)
        work = {job: share for job, share in zip(jobs, shares, strict=True) if share}
        if not work:
            return
        # Whoever was served goes to the back, so that prompts take turns.
        self._queue = dict.fromkeys(sorted(jobs, key=work.__contains__))
        repeat = shares == [demand.tokens for demand in demands]
        try:
            self._step = self._model.submit(work, repeat=repeat, on_done=self._on_done)
        except (MoeError, ValueError) as error:
            for job in work:
                job.fail(error)
            self._submit()

    def _on_done(self) -> None:
        self._step = None
        self._submit()
