"""Runs a backend's methods on a pool of workers, and retries those that lose their worker."""

from __future__ import annotations

import functools
import logging
import os
import pickle
from typing import Any

from forkgym.backend import Backend
from forkgym.environment import Task
from forkgym.runtimes.forkserver.backends.backend_worker import BackendWorker, memory_limit
from forkgym.runtimes.forkserver.backends.episode_state_snapshot import World
from forkgym.runtimes.forkserver.backends.scheduler import Scheduler
from forkgym.runtimes.forkserver.warm_processes import WarmProcess
from forkgym.runtimes.forkserver.worker_process import TimedOut
from forkgym.runtimes.forkserver.worker_socket import WorkerLost
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits.fair_timeout import Sample

log = logging.getLogger("forkgym")

MAX_DEFAULT_WORKERS = 8
ATTEMPTS = 3


def pool_size(settings: RuntimeSettings) -> int:
    return settings.backend_workers or min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)


class BackendUsage:
    """Implements `Usage` for a series of calls. Only their own CPU time in a worker counts."""

    def __init__(self) -> None:
        self.pending = False
        self.counts_loading = False
        """This says whether the next call also pays for `enter` and for `uncharged` blocks."""
        self.worker: BackendWorker | None = None
        self.finished_seconds = 0.0

    def sample(self) -> Sample:
        return Sample(asleep=False, excused=self.pending)

    def seconds(self, slept: float, elapsed: float) -> float:
        return self.finished_seconds + (self.worker.charge() if self.worker else 0.0)


class WorkerPool:
    def __init__(
        self, backend: type[Backend], zygote: WarmProcess, settings: RuntimeSettings
    ) -> None:
        self.zygote, self._name, self._settings = zygote, backend.__name__, settings
        self._fills_worlds = backend.reset is not Backend.reset
        new_worker = functools.partial(BackendWorker, zygote, settings)
        self._scheduler = Scheduler(pool_size(settings), new_worker)

    async def new_world(self, task: Task, seed: int) -> World:
        empty = World(task.id, pickle.dumps(task, 5))
        if not self._fills_worlds:
            return empty
        return (await self.run("reset", seed, empty, BackendUsage()))[1]

    async def run(
        self, method: str, argument: Any, world: World, usage: BackendUsage
    ) -> tuple[Any, World]:
        """Run a method of `BackendHost`, and return its value and the world after it.

        An error that the policy may have caused has the kind "memory" or "ungradable". Any other
        is a `BackendFailure`.
        """
        usage.pending = True
        try:
            slot = await self._scheduler.acquire(world.task_id)
            try:
                usage.worker = slot.worker
                call = (method, argument, world, usage.counts_loading)
                return await self._run_with_retries(slot.worker, *call)
            finally:
                usage.finished_seconds += slot.worker.charge()
                usage.worker = None
                self._scheduler.release(slot, linger=method == "call")
        except OSError as error:  # The sandbox's socket would take this for its own error.
            raise BackendFailure(f"A worker of {self._name} could not start: {error}") from None
        finally:
            usage.pending = False

    def tidy(self) -> None:
        self._scheduler.end_surplus_workers()

    async def _run_with_retries(
        self, worker: BackendWorker, method: str, argument: Any, world: World, charge_loading: bool
    ) -> tuple[Any, World]:
        """Discard the worker after any error, which may have left its backend half changed."""
        deaths, lacked_memory = 0, False
        while deaths < ATTEMPTS:
            try:
                return await worker.run(method, argument, world, charge_loading)
            except TimedOut:
                worker.discard()
                raise BackendFailure(
                    f"{self._name} did not answer within {self._settings.env_timeout:g} s. "
                    "Raise --env-timeout if it needs longer."
                ) from None
            except WorkerLost:
                worker.discard()
                deaths += 1
                log.warning("A worker of %s was lost. Forking another.", self._name)
            except EnvironmentFailure as error:
                worker.discard()
                if error.kind != "memory":
                    if error.kind and method == "grade":
                        raise
                    raise BackendFailure(str(error), error.trace) from None
                if lacked_memory:  # This worker was new, so no other episode had used its memory.
                    limit = memory_limit(self._settings)
                    text = f"MemoryError: {self._name} needed more than {limit} MB."
                    raise WorkerLost(text, error.trace, "memory") from None
                lacked_memory = True
        raise BackendFailure(
            f"{ATTEMPTS} workers of {self._name} died in one call. Look for os._exit(), a crash in "
            "an extension module, or a machine that is out of memory."
        )
