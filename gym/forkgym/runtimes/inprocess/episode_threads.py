"""Runs blocking calls on episodes' threads, and wakes those threads one after another.

If all were woken at once, each would sleep again until it got the GIL, and thousands of them could
starve the event loop. So a thread that has finished wakes the next, and the last wakes the loop.
After `SERIAL_SECONDS`, each wakes the next before it begins, so that slow work overlaps without
limit.

With plain threads that each wake the loop, a blocking step over HTTP costs the service 13% to 18%
more CPU (the `steps` part of `benchmarks.rollouts`, with 64 episodes on 2 busy cores).
"""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from forkgym.runtimes.inprocess.loop_wait_policy import LoopWaitPolicy

SERIAL_SECONDS = 0.005  # A thread that computes keeps the GIL this long anyway.
MAX_IDLE = 128

Outcome = tuple[Any, BaseException | None]


class Job(NamedTuple):
    """Holds one blocking call."""

    work: Callable[[], Any]
    ended: asyncio.Future[Outcome]
    """This is done only when the work has really ended, so it must not be cancelled."""
    ended_or_slow: asyncio.Future[None]
    """This is done by then too, and at the latest after `SERIAL_SECONDS`. It may be cancelled."""


class _LoopState(threading.local):
    """Holds what each event loop's thread has for itself."""

    def __init__(self) -> None:
        self.dispatcher: ThreadDispatcher | None = None
        self.wait_policy = LoopWaitPolicy()


_local = _LoopState()
_idle: list[EpisodeThread] = []
os.register_at_fork(after_in_child=_idle.clear)


class EpisodeThread:
    """Holds a thread that starts with its first job. A job that hangs does not block exit."""

    _loop: asyncio.AbstractEventLoop
    _context: contextvars.Context

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[ThreadDispatcher, Job | None]] = queue.SimpleQueue()
        self._started = threading.Lock()

    @classmethod
    def take(cls) -> EpisodeThread:
        """Return an idle thread if there is one, as a new one costs more than a small episode."""
        try:
            thread = _idle.pop()
        except IndexError:
            thread = cls()
        thread._loop, thread._context = asyncio.get_running_loop(), contextvars.Context()
        return thread

    def run(self, work: Callable[[], Any]) -> Job:
        futures = self._loop.create_future(), self._loop.create_future()
        self._send(job := Job(functools.partial(self._context.run, work), *futures))
        return job

    def close(self) -> None:
        """Give the thread back for reuse. It must have no job."""
        if not self._loop.is_running():
            self._inbox.put((ThreadDispatcher(self._loop), None))
        elif len(_idle) < MAX_IDLE:
            _idle.append(self)
        else:
            self._send(None)

    def wake(self, dispatcher: ThreadDispatcher, job: Job | None) -> None:
        if self._started.acquire(blocking=False):
            try:  # Thread.start() would wait until the new thread has had the GIL.
                _thread.start_new_thread(self._serve, ())
            except RuntimeError:
                self._started.release()
                raise
        self._inbox.put((dispatcher, job))

    def _serve(self) -> None:
        while True:
            dispatcher, job = self._inbox.get()
            dispatcher.run_job(job)
            if job is None:
                return
            del dispatcher, job  # Otherwise an idle thread keeps its last episode alive.

    def _send(self, job: Job | None) -> None:
        dispatcher = _local.dispatcher
        if dispatcher is None or dispatcher.started or dispatcher.loop is not self._loop:
            dispatcher = _local.dispatcher = ThreadDispatcher(self._loop)
            self._loop.call_soon(dispatcher.start, _local.wait_policy)
        dispatcher.waiting.append((self, job))


class ThreadDispatcher:
    """Runs the jobs that were submitted in one iteration of the event loop.

    It needs no lock, because threads change only its deques, whose ends are atomic.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.started = loop, False
        self.waiting: deque[tuple[EpisodeThread, Job | None]] = deque()
        self._finished: deque[tuple[Job, Outcome]] = deque()
        self._watchdog: asyncio.TimerHandle | None = None
        self._overlapping = False
        self._wakeups: queue.SimpleQueue[None] | None = None  # The waiting loop reads this.
        self._undelivered: set[asyncio.Future[None]] = set()

    def start(self, policy: LoopWaitPolicy) -> None:
        self.started = True
        self._undelivered = {job.ended_or_slow for _, job in self.waiting if job}
        if seconds := min(policy.seconds_to_wait(len(self.waiting)), SERIAL_SECONDS):
            self._wake_and_wait(policy, seconds)
        else:
            self._wake_next()
        self._deliver_results()
        if self.waiting or self._undelivered:
            self._watchdog = self.loop.call_later(SERIAL_SECONDS - seconds, self._start_overlapping)

    def run_job(self, job: Job | None) -> None:
        """Run one job on the thread that calls this, and wake the next thread or the loop."""
        woke_next = self._overlapping and self._wake_next()
        if job:
            try:
                outcome: Outcome = (job.work(), None)
            except BaseException as error:
                outcome = (None, error)
            self._finished.append((job, outcome))
        if not (self.waiting if woke_next else self._wake_next()):
            self._deliver_results_soon()

    def _wake_and_wait(self, policy: LoopWaitPolicy, seconds: float) -> None:
        """Block the loop until the jobs have ended, or `seconds` have passed."""
        thread, job = self.waiting[0]
        if job:  # The first job stands for all.
            self.waiting[0] = thread, Job(functools.partial(policy.measure, job.work), *job[1:])
        self._wakeups = queue.SimpleQueue()
        self._wake_next()
        try:
            self._wakeups.get(timeout=seconds)
        except queue.Empty:
            policy.note_wait(seconds, sufficed=False)
        else:
            policy.note_wait(seconds, sufficed=True)
        self._wakeups = None

    def _start_overlapping(self) -> None:
        self._overlapping = True
        # The length is read first, since the woken threads may empty the queue at once.
        if len(self.waiting) > 1:
            self._watchdog = self.loop.call_later(SERIAL_SECONDS, self._start_overlapping)
        self._wake_next()
        self._deliver_results()
        while self._undelivered:
            _settle(self._undelivered.pop())

    def _wake_next(self) -> bool:
        while True:
            try:
                thread, job = self.waiting.popleft()
            except IndexError:
                return False
            try:
                thread.wake(self, job)
                return True
            except RuntimeError as error:  # The system has no thread to spare.
                if job:
                    self._finished.append((job, (None, error)))
                    self._deliver_results_soon()

    def _deliver_results_soon(self) -> None:
        if wakeups := self._wakeups:  # The loop delivers after it has unset this.
            wakeups.put(None)
            return
        with contextlib.suppress(RuntimeError):  # The service has stopped meanwhile.
            self.loop.call_soon_threadsafe(self._deliver_results)

    def _deliver_results(self) -> None:
        # This is read first, since a job that ends while others wait relies on the watchdog.
        all_began = not self.waiting
        while self._finished:
            job, outcome = self._finished.popleft()
            job.ended.set_result(outcome)
            self._undelivered.discard(job.ended_or_slow)
            _settle(job.ended_or_slow)
        if self._watchdog and all_began and not self._undelivered:
            self._watchdog.cancel()


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
