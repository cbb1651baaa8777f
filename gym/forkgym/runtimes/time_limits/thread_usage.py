"""Measures the time that a step uses in the service's process, on a thread or the event loop."""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from forkgym.environment import Action
from forkgym.runtimes.inprocess.environment_method_executor import CALLS, EpisodeExecutor
from forkgym.runtimes.supervision.supervised_process import SUBREAPER
from forkgym.runtimes.time_limits import procfs
from forkgym.runtimes.time_limits.fair_timeout import Sample
from forkgym.runtimes.time_limits.lock_waits import QueuePosition
from forkgym.runtimes.time_limits.procfs import Activity
from forkgym.runtimes.time_limits.wait_reasons import Blocking

SCAN_SHARE = 0.05  # Scanning background work takes at most this share of the event loop's time.


class InProcessUsage:
    """This measures one call of an environment's `step`, made through `observed`.

    A step that waits may be waiting for background work: a thread or a program whose owner is not
    known. While any such work wants to run, the step is charged for the progress of the slowest.
    That is never more than the step's own background work has used.
    """

    def __init__(self, executor: EpisodeExecutor) -> None:
        self._executor = executor
        self._position = QueuePosition(CALLS.current(), executor.needs_held_lock)
        self._cpu = self._other_cpu = self._last_loop_cpu = 0.0
        self._thread = 0
        self._thread_cpu_before = self._last_thread_cpu = 0.0
        self._awaited: asyncio.Future[Any] | None = None
        self._returned_awaitable = False
        self._programs: dict[int, Activity] | None = None
        self._background: dict[int, Activity] = {}

    def observed(self, step: Callable[[Action], Any]) -> Callable[[Action], Any]:
        """Wrap `step` so that this object can see where it runs and how much CPU it uses."""
        if inspect.iscoroutinefunction(step):

            async def on_loop(action: Action) -> Any:
                self._executor.coroutine = step(action)
                return await self._drive(self._executor.coroutine)

            on_loop.__name__ = "step"
            return on_loop

        def on_thread(action: Action) -> Any:
            self._thread_cpu_before, self._thread = time.thread_time(), threading.get_native_id()
            try:
                result = step(action)
            finally:
                self._thread, self._cpu = 0, time.thread_time() - self._thread_cpu_before
            self._returned_awaitable = inspect.isawaitable(result)
            return result

        on_thread.__name__ = "step"
        return on_thread

    def sample(self) -> Sample:
        if thread := self._thread:
            waits, still, *_ = self._sample_thread(thread)
            unmoved = still
        else:  # The step awaits something, or else it queues for its thread or for the loop.
            pending = self._awaited is not None and not self._awaited.done()
            waits, still = pending or self._returned_awaitable, False
            unmoved, self._last_loop_cpu = self._cpu == self._last_loop_cpu, self._cpu
        blocking = self._executor.blocked_on() if waits else Blocking.NONE
        queueing = self._position.sample(blocking, still=unmoved)
        if not waits:
            self._background = {}
            return Sample(asleep=False, queueing=queueing)
        before, self._background = self._background, _BACKGROUND.scan()
        progress = [
            now.cpu - before.get(key, now).cpu for key, now in self._background.items() if now.busy
        ]
        self._other_cpu += max(0.0, min(progress, default=0.0))
        return Sample(not progress, still, queueing)

    def seconds(self, slept: float, elapsed: float) -> float:
        thread = self._thread
        cpu = procfs.thread_cpu(thread) - self._thread_cpu_before if thread else self._cpu
        return min(cpu + self._other_cpu + slept, elapsed)

    def _sample_thread(self, thread: int) -> Sample:
        """Look at the step's own thread and at the programs that this thread has started."""
        cpu, busy = procfs.own_thread(thread, self._last_thread_cpu)
        before = self._programs
        self._programs = {pid: procfs.process_tree(pid) for pid in _programs_of(thread)}
        gained = 0.0
        for pid, now in self._programs.items():
            busy = busy or now.busy
            if before is not None:
                gained += max(0.0, now.cpu - before[pid].cpu) if pid in before else now.cpu
        self._other_cpu += gained
        last, self._last_thread_cpu = self._last_thread_cpu, cpu
        return Sample(not busy, still=cpu == last and not gained)

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `coroutine`, and note its CPU time and the future that it waits for."""
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            began, self._awaited = time.thread_time(), None
            try:
                self._awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self._cpu += time.thread_time() - began
            try:
                resume, value = coroutine.send, (yield self._awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error


class _Background:
    """This finds the threads and programs that steps may have started. Steps share each scan."""

    def __init__(self) -> None:
        self._found: dict[int, Activity] = {}
        self._valid_until = 0.0

    def scan(self) -> dict[int, Activity]:
        if time.monotonic() >= self._valid_until:
            began, loop_thread = time.thread_time(), threading.get_native_id()
            last, self._found, programs = self._found, {}, _programs_of(loop_thread)
            for thread in threading.enumerate():
                # The threads that run the episodes' own calls appear as dummies, if at all.
                native = None if thread.name.startswith("Dummy-") else thread.native_id
                if native and native != loop_thread:
                    last_cpu = last[native].cpu if native in last else 0.0
                    self._found[native] = procfs.own_thread(native, last_cpu)
                    programs += _programs_of(native)
            self._found |= {pid: procfs.process_tree(pid, may_park=True) for pid in programs}
            self._valid_until = time.monotonic() + (time.thread_time() - began) / SCAN_SHARE
        return self._found


_BACKGROUND = _Background()


def _programs_of(thread: int) -> list[int]:
    """Return the ids of the programs that a thread started, except the service's own."""
    return [
        pid
        for pid in procfs.children(os.getpid(), thread)
        if bytes(SUBREAPER) not in procfs.read(f"{pid}/cmdline")
    ]
