"""Hands work to threads one after another, so that they do not fight over the GIL.

Woken at once, each thread sleeps again until it gets the GIL, and then takes it from the loop.
That costs more than a small step does. So a thread that has finished wakes the next, and the last
wakes the loop. After `PATIENCE`, all that are left start at once, so slow work still overlaps.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

PATIENCE = 0.005  # As long as a thread that computes keeps the GIL anyway.

Outcome = tuple[Any, BaseException | None]
Job = tuple[Callable[[], Any], asyncio.Future[Outcome], "Relay"]

_local = threading.local()


class Runner:
    """A thread. It is a daemon, so that work that never returns cannot hold up the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()

    def run(self, work: Callable[[], Any]) -> asyncio.Future[Outcome]:
        loop = asyncio.get_running_loop()
        relay: Relay | None = getattr(_local, "relay", None)
        if relay is None or relay.started or relay.loop is not loop:
            relay = _local.relay = Relay(loop)
        outcome = loop.create_future()
        relay.waiting.append((self._jobs, (work, outcome, relay)))
        return outcome

    def close(self) -> None:
        self._jobs.put(None)


class Relay:
    """The work of one turn of the loop. Threads share only its deques, whose ends are atomic."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.started = loop, False
        self.waiting: deque[tuple[queue.SimpleQueue[Job | None], Job]] = deque()
        self._finished: deque[tuple[asyncio.Future[Outcome], Outcome]] = deque()
        self._watchdog: asyncio.TimerHandle | None = None
        loop.call_soon(self._start)

    def finish(self, future: asyncio.Future[Outcome], outcome: Outcome) -> None:
        self._finished.append((future, outcome))
        if not self._wake_next():
            with contextlib.suppress(RuntimeError):  # The service has stopped meanwhile.
                self.loop.call_soon_threadsafe(self._settle)

    def _start(self) -> None:
        self.started = True
        if len(self.waiting) > 1:
            self._watchdog = self.loop.call_later(PATIENCE, self._wake_all)
        self._wake_next()

    def _wake_all(self) -> None:
        while self._wake_next():
            pass
        self._settle()

    def _wake_next(self) -> bool:
        try:
            jobs, job = self.waiting.popleft()
        except IndexError:
            return False
        jobs.put(job)
        return True

    def _settle(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        while self._finished:
            future, outcome = self._finished.popleft()
            if not future.done():
                future.set_result(outcome)


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    for work, future, relay in iter(jobs.get, None):
        try:
            outcome: Outcome = (work(), None)
        except BaseException as error:
            outcome = (None, error)
        relay.finish(future, outcome)
