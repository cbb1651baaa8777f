"""Controls one trusted worker, which is forked from its backend's zygote whenever it is lost."""

from __future__ import annotations

import os
import pickle
from typing import Any

from forkgym.runtimes.forkserver.backends.episode_state_snapshot import World, versions
from forkgym.runtimes.forkserver.warm_processes import WarmProcess
from forkgym.runtimes.forkserver.worker.backend_call_cpu_clock import CallCpuClock
from forkgym.runtimes.forkserver.worker.backend_state_mapping import Commit
from forkgym.runtimes.forkserver.worker_process import FORK_TIMEOUT, WorkerProcess
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits import procfs

MIN_MEMORY_MB = 1024


def memory_limit(settings: RuntimeSettings) -> int:
    """Return the MB that a worker may add to its zygote's memory."""
    return max(MIN_MEMORY_MB, settings.code_memory)


class BackendWorker:
    def __init__(self, zygote: WarmProcess, settings: RuntimeSettings) -> None:
        self._zygote, self._settings = zygote, settings
        self._process: WorkerProcess | None = None
        self._clock: CallCpuClock | None = None

    async def run(
        self, method: str, argument: Any, world: World, charge_loading: bool
    ) -> tuple[Any, World]:
        """Run a method of `BackendHost`, and return its value and the world after it."""
        if self._clock:
            self._clock.clear()
        if not (self._process and self._process.alive):
            self.discard()
            self._process = await self._start()
        process, next_version = self._process, next(versions)
        command = ("run_backend", method, argument, world.version, next_version, charge_loading)
        timeout, result = self._settings.env_timeout, None
        if process.pid in world.holders:
            result = await process.call(*command, None, timeout=timeout)
        if result is None:
            sent = (world.pickled_task, world.entries())
            result = await process.call(*command, sent, timeout=timeout)
        value, commit, done = pickle.loads(result)  # Only trusted code has written this.
        if commit:
            world.holders.discard(process.pid)
            world = world.after(Commit(*commit), next_version, done)
        world.holders.add(process.pid)
        return value, world

    def charge(self) -> float:
        """Return the CPU seconds that the current or last method has been charged."""
        if not (self._process and self._clock):
            return 0.0
        return self._clock.seconds(procfs.process_cpu(self._process.pid))

    def discard(self) -> None:
        if self._process:
            self._process.release()
        self._process = self._clock = None

    async def _start(self) -> WorkerProcess:
        try:
            process = await self._zygote.fork()
        except EnvironmentFailure as error:
            raise BackendFailure(f"A worker could not start: {error}", error.trace) from None
        try:
            with open(os.memfd_create("forkgym", os.MFD_CLOEXEC), "r+b", buffering=0) as shared:
                self._clock = CallCpuClock(shared.fileno())
                memory, files = memory_limit(self._settings), [shared.fileno()]
                await process.call("start_backend", memory, timeout=FORK_TIMEOUT, files=files)
        except BaseException:
            process.release()
            raise
        return process
