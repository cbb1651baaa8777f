"""Runs blocking calls on episodes' threads, and wakes those threads one after another.

If all were woken at once, each would sleep again until it got the GIL, and thousands of them could
starve the event loop. So a thread that has finished wakes the next, and the last wakes the loop.
After `SERIAL_SECONDS`, each wakes the next before it begins, so that slow work overlaps without
limit.

The loop blocks while quick calls run, because passing the GIL back and forth costs more than they
do. If they prove slow, or sleep while the loop could work, it stops waiting for calls for a while.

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
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

SERIAL_SECONDS = 0.005  # A thread that computes keeps the GIL this long anyway.
QUICK_SECONDS = 0.00015  # The loop waits this long for each call, and as long again to wake one.
SLEEP_SECONDS = 0.00003  # A call that is off the CPU for longer than this is not worth a wait.
LOST_SHARE = 0.02  # Waits for slow or sleeping calls take about this share of the loop's time.
MAX_IDLE = 128

Outcome = tuple[Any, BaseException | None]


class Job(NamedTuple):
    """Holds one blocking call. `ended` gets its outcome, and must not be cancelled."""

    work: Callable[[], Any]
    ended: asyncio.Future[Outcome]


_local = threading.local()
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

    def run(self, work: Callable[[], Any]) -> asyncio.Future[Outcome]:
        """Begin `work` in the loop's next iteration, and return its `Job.ended`."""
        ended = self._loop.create_future()
        self._send(Job(functools.partial(self._context.run, work), ended))
        return ended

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
        dispatcher: ThreadDispatcher | None = getattr(_local, "dispatcher", None)
        if dispatcher is None or dispatcher.started or dispatcher.loop is not self._loop:
            dispatcher = _local.dispatcher = ThreadDispatcher(self._loop)
            self._loop.call_soon(dispatcher.start)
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
        self._slept = 0.0

    def start(self) -> None:
        self.started = True
        if time.monotonic() < getattr(_local, "no_waits_until", 0):
            self._wake_and_watch()
        else:
            self._wake_and_wait()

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

    def _wake_and_wait(self) -> None:
        """Block the loop until the jobs have ended, or have taken longer than quick ones do."""
        seconds = min((len(self.waiting) + 1) * QUICK_SECONDS, SERIAL_SECONDS)
        thread, job = self.waiting[0]
        if job:  # The first job stands for all, since reading the CPU's clock is a system call.
            timed = functools.partial(self._note_sleep, job.work)
            self.waiting[0] = thread, Job(timed, job.ended)
        self._wakeups = queue.SimpleQueue()
        self._wake_next()
        try:
            self._wakeups.get(timeout=seconds)
            was_in_vain = self._slept > SLEEP_SECONDS
        except queue.Empty:
            was_in_vain = True
        if was_in_vain:
            _local.no_waits_until = time.monotonic() + seconds / LOST_SHARE
        self._wakeups = None
        if self.waiting:
            self._watchdog = self.loop.call_later(SERIAL_SECONDS - seconds, self._start_overlapping)
        self._deliver_results()

    def _note_sleep(self, work: Callable[[], Any]) -> Any:
        before = time.monotonic() - time.thread_time()
        try:
            return work()
        finally:
            self._slept = time.monotonic() - time.thread_time() - before

    def _wake_and_watch(self) -> None:
        # The length is read first, since the woken threads may empty the queue at once.
        if len(self.waiting) > 1:
            self._watchdog = self.loop.call_later(SERIAL_SECONDS, self._start_overlapping)
        self._wake_next()

    def _start_overlapping(self) -> None:
        self._overlapping = True
        self._wake_and_watch()
        self._deliver_results()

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
        if self._watchdog and not self.waiting:
            self._watchdog.cancel()
        while self._finished:
            job, outcome = self._finished.popleft()
            job.ended.set_result(outcome)
