"""Decides who may use a session: one lease at a time, with at most one task waiting in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from moe_sdk._base.errors import SessionBusyError

Check = Callable[[], None]
"""Called after each await, it raises if the session is no longer the caller's."""


@dataclass(eq=False, slots=True)
class Lease:
    """One stream's, or one prefill's, right to the session."""

    ended: bool = False
    taken_over: bool = False
    prompt_edit: int | None = None
    """Which of the session's edits is the stream's own prompt, until that is accepted."""
    is_prepared: bool = False


@dataclass(eq=False, frozen=True, slots=True)
class _Wait:
    task: anyio.TaskInfo
    scope: anyio.CancelScope


class _InterruptedError(Exception):
    """Unwinds a task that woke up to find its wait already ended."""


class Leases:
    def __init__(self) -> None:
        self._current: Lease | None = None
        self._wait: _Wait | None = None

    def _refuse_if_waiting(self) -> None:
        # A cancelled task may not have run yet, and its session is as good as free.
        if self._wait is not None and not self._wait.task.has_pending_cancellation():
            raise SessionBusyError(
                "another task is waiting on this session; let it finish, call session.stop(), or "
                "give each task a session of its own"
            )

    def take_over(self) -> Lease:
        self._refuse_if_waiting()
        if self._current is not None:
            self._current.taken_over = not self._current.ended
        self._wait = None
        self._current = Lease()
        return self._current

    @property
    def is_awaited(self) -> bool:
        return self._wait is not None

    @property
    def current(self) -> Lease | None:
        return self._current

    def end_current(self) -> None:
        """Ends the lease normally, waking the task that waits in it."""
        if self._current is not None:
            self._current.ended = True
        self.revoke()

    def revoke(self) -> None:
        """Wakes the task that waits in the lease, and leaves its reader to find out why."""
        if self._wait is not None:
            self._wait.scope.cancel()
        self._current = self._wait = None

    @contextmanager
    def waiting(self, lease: Lease, on_abort: Callable[[], None]) -> Iterator[Check]:
        """Wraps one awaited call. If the lease is ended meanwhile, the body is left quietly.

        The body calls what this yields after each await, before it touches the session.
        `on_abort` runs if the body is cancelled or fails while the session is still its own.
        """
        if lease.taken_over:
            raise SessionBusyError(
                "a later call has taken this stream's session over; call session.stream() to go on"
            )
        self._refuse_if_waiting()
        wait = self._wait = _Wait(anyio.get_current_task(), anyio.CancelScope())

        def check() -> None:
            if self._wait is not wait:
                raise _InterruptedError

        with wait.scope:
            try:
                yield check
            except _InterruptedError:
                pass
            except BaseException:
                if self._wait is wait:
                    on_abort()
                raise
            finally:
                if self._wait is wait:
                    self._wait = None
