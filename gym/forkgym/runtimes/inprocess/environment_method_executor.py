"""Calls an environment's methods in the service's process, without stalling the event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

from forkgym.runtimes.env_adapter.plain_results import plain_error
from forkgym.runtimes.inprocess.episode_threads import EpisodeThread, Outcome
from forkgym.runtimes.inprocess.to_thread_job_tracking import record_executor_jobs
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.service_calls.deadline import time_apart_from_calls, timeout_apart_from_calls
from forkgym.runtimes.time_limits import wait_reasons
from forkgym.runtimes.time_limits.lock_waits import Call, CallsByLoop

CALLS = CallsByLoop()  # It holds the calls of all executors, since environments can share a lock.


class EpisodeExecutor:
    """Runs one instance's methods under a deadline, the blocking ones on a thread of its own.

    One thread for all its calls suits objects that are bound to a thread, such as an SQLite
    connection. Calls never overlap. A caller that is cancelled or times out returns at once, and
    the next call waits until the method that it abandoned has really ended.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.running = ""
        """This names the method that is running, even if its caller has left."""
        self.coroutine: Any = None
        """If the running method is async, this is its coroutine."""
        self._thread_ids: tuple[int, int] | None = None
        self._became_idle: asyncio.Event | None = None  # It exists only while someone waits.
        self._episode_thread: EpisodeThread | None = None
        self._work: asyncio.Future[Outcome] | None = None
        self._executor_jobs: set[concurrent.futures.Future[Any]] = set()
        self._draining: asyncio.Task[None] | None = None
        self._context = contextvars.copy_context()
        self._closed = False

    async def call(
        self,
        method: Callable[..., Any],
        *arguments: Any,
        then: Callable[[Any], Any] | None = None,
        cancel: bool = True,
    ) -> Any:
        """Return the result of `method`, passed through `then`.

        An error in either is raised as `EnvironmentFailure`. `cancel` says whether an async method
        is cancelled when its caller is.
        """
        due = time_apart_from_calls() + self.timeout
        try:
            if self.running:
                await _wait_until(due, self.idle())
            result = await self._run(method, arguments, cancel, due)
            return then(result) if then else result
        except _Late:
            raise EnvironmentFailure(
                f"{_name(method)}() did not return within {self.timeout:g} s. "
                "Raise --env-timeout if it needs longer."
            ) from None
        except (Exception, SystemExit) as error:
            raise EnvironmentFailure.reported(plain_error(error)) from None

    async def idle(self) -> None:
        """Wait until no method is running."""
        while self.running:
            self._became_idle = self._became_idle or asyncio.Event()
            await self._became_idle.wait()

    def blocked_on(self) -> wait_reasons.Blocking:
        """Return what the running method is waiting for."""
        if thread := self._thread_ids:
            return wait_reasons.of_thread(*thread)
        return wait_reasons.of_coroutine(self.coroutine, self._work)

    def needs_held_lock(self) -> bool:
        """Return whether a running blocking method may be waiting for a lock or a busy pool."""
        thread = self._thread_ids
        return thread is not None and wait_reasons.needs_held_lock(thread[1])

    def interrupt(self) -> None:
        """Cancel the running method if it is async. A blocking one cannot be stopped."""
        if isinstance(self._work, asyncio.Task):
            self._work.cancel()

    def close(self) -> None:
        """Give the thread back, as soon as no method is running."""
        self._closed = True
        if self._episode_thread and not self.running:
            self._episode_thread.close()
            self._episode_thread = None

    async def _run(
        self, method: Callable[..., Any], arguments: tuple[Any, ...], cancel: bool, due: float
    ) -> Any:
        self.running, abandoned = _name(method), False
        call = CALLS.current().begin(self.blocked_on)

        def begin() -> Any:
            self._thread_ids = threading.get_native_id(), threading.get_ident()
            try:
                result = method(*arguments)
            finally:
                self._thread_ids = None
            if not inspect.iscoroutine(result):
                return result
            self.coroutine = result
            return _DiscardableCoroutine(result)

        try:
            if inspect.iscoroutinefunction(method):
                result = begin()
            else:
                self._episode_thread = self._episode_thread or EpisodeThread.take()
                job = self._episode_thread.run(begin)
                result = await self._result_of(job.ended, job.ended_or_slow, due)
            if inspect.isawaitable(result):
                task = asyncio.create_task(self._await_outcome(result), context=self._context)
                result = await self._result_of(task, asyncio.sleep(0), due)
            return result
        except (asyncio.CancelledError, _Late):
            abandoned = call.abandoned = True
            if cancel:
                self.interrupt()
            self._draining = asyncio.create_task(self._drain(call))
            raise
        finally:
            if not abandoned:
                self._end_call(call)

    async def _result_of(
        self, work: asyncio.Future[Outcome], short_wait: Awaitable[None], due: float
    ) -> Any:
        """Wait for `work` without ever cancelling it, and return or raise its outcome.

        Most work ends within `short_wait`, and then needs neither a timer nor a shield.
        """
        self._work = work
        await short_wait
        if not work.done():
            await _wait_until(due, asyncio.shield(work))
        elif time_apart_from_calls() > due:  # The work blocked the event loop all that time.
            raise _Late
        result, error = work.result()
        if isinstance(error, Exception):
            raise error
        if error:
            raise RuntimeError(f"The environment raised {error!r}.") from error
        return result

    async def _await_outcome(self, call: Awaitable[Any]) -> Outcome:
        self._executor_jobs = set()
        record_executor_jobs(self._executor_jobs)
        try:
            return await call, None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return None, error

    async def _drain(self, call: Call) -> None:
        """Stay busy until the method whose caller left has ended, and so have its threads."""
        assert self._work
        await asyncio.wait([self._work])
        jobs = map(asyncio.wrap_future, self._executor_jobs.copy())
        await asyncio.gather(*jobs, return_exceptions=True)
        self._end_call(call)

    def _end_call(self, call: Call) -> None:
        self.running, self._work, self._draining = "", None, None
        self.coroutine = None
        call.calls.end(call)
        self._executor_jobs.clear()
        if self._became_idle:
            self._became_idle.set()
            self._became_idle = None
        if self._closed:
            self.close()


class _Late(Exception):
    """A deadline has passed. A `TimeoutError` could be the environment's own."""


class _DiscardableCoroutine:
    """Wraps a coroutine whose caller may have left, so Python does not warn that it never ran."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def __del__(self) -> None:
        self._coroutine.close()


async def _wait_until(due: float, awaited: Awaitable[object]) -> None:
    """Wait for `awaited`, and raise `_Late` once `time_apart_from_calls` reaches `due`."""
    try:
        async with timeout_apart_from_calls(due - time_apart_from_calls()):
            await awaited
    except TimeoutError:
        raise _Late from None


def _name(method: Callable[..., Any]) -> str:
    return getattr(method, "__name__", "") or type(method).__name__
