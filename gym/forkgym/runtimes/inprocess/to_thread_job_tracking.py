"""Finds the threads that an async method started, which keep running when it is cancelled."""

from __future__ import annotations

import asyncio
import contextvars
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A thread is started whenever none is free. A step whose tool queued behind other episodes' tools
# would seem to sleep by its own choice, and its time limit would run.
MAX_THREADS = 1 << 16

_jobs: contextvars.ContextVar[set[Future[Any]]] = contextvars.ContextVar("executor_jobs")
_prepared: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


class _RecordingExecutor(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        job = super().submit(fn, *args, **kwargs)
        if (jobs := _jobs.get(None)) is not None:
            jobs.add(job)
            job.add_done_callback(jobs.discard)
        return job


def record_executor_jobs(jobs: set[Future[Any]]) -> None:
    """Keep the unfinished `asyncio.to_thread` calls of this task and its subtasks in `jobs`."""
    if (loop := asyncio.get_running_loop()) not in _prepared:
        _prepared.add(loop)
        loop.set_default_executor(_RecordingExecutor(MAX_THREADS, "asyncio"))
    _jobs.set(jobs)
