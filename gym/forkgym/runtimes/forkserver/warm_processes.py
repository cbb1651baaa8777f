"""Keeps the warm processes that episodes are forked from: zygotes and task processes."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from forkgym.environment import Task
from forkgym.runtimes.forkserver.worker_process import WorkerProcess
from forkgym.runtimes.forkserver.worker_socket import WorkerLost
from forkgym.runtimes.settings import RuntimeSettings

log = logging.getLogger("forkgym")

SANDBOX_BATCH = 5


class WarmProcess:
    """Holds a process to fork from. It is built on first use, and again whenever it is lost."""

    def __init__(self, title: str, build: Callable[[], Awaitable[WorkerProcess]]) -> None:
        self._title, self._build = title, build
        self._building: asyncio.Future[WorkerProcess] | None = None

    async def ready(self) -> WorkerProcess:
        building = self._building
        if building and building.done():
            if building.cancelled() or building.exception():
                building = None
            elif not building.result().alive:
                log.warning("The %s was lost. Building it again.", self._title)
                building.result().release()
                building = None
        if building is None:
            building = self._building = asyncio.ensure_future(self._build())
            building.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(building)  # Others may be waiting for it too.

    async def fork(self, *, confine: bool = False) -> WorkerProcess:
        return (await self.fork_batch(1, confine=confine))[0]

    async def fork_batch(self, count: int, *, confine: bool) -> list[WorkerProcess]:
        try:
            return await (await self.ready()).fork_batch(count, confine=confine)
        except WorkerLost:  # It died between the check and the fork.
            return await (await self.ready()).fork_batch(count, confine=confine)

    async def close(self) -> None:
        building, self._building = self._building, None
        if building:
            building.cancel()
            await asyncio.wait([building])
            if not building.cancelled() and not building.exception():
                building.result().release()


class SpareSandboxes:
    """Forks sandboxes in batches, and keeps the spare ones, which have run nothing, for later.

    After each command, a parent copies the pages that it shares with its new forks, and the
    processor has to fetch the code of a fork again. A batch pays for both only once.
    """

    def __init__(self, parent: WarmProcess) -> None:
        self._parent = parent
        self._spares: list[WorkerProcess] = []
        self._lock = asyncio.Lock()

    async def take(self) -> WorkerProcess:
        async with self._lock:
            while self._spares:
                if (spare := self._spares.pop()).alive:
                    return spare
                spare.release()
            self._spares = await self._parent.fork_batch(SANDBOX_BATCH, confine=True)
            return self._spares.pop()

    def release(self) -> None:
        while self._spares:
            self._spares.pop().release()


@dataclass
class TaskProcess:
    """Holds a fork of the zygote that has loaded one task, and counts the episodes that use it."""

    warm: WarmProcess
    spares: SpareSandboxes | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)

    async def fork_episode(self, *, confine: bool) -> WorkerProcess:
        if confine and self.spares:
            return await self.spares.take()
        return await self.warm.fork(confine=confine)

    async def close(self) -> None:
        if self.spares:
            self.spares.release()
        await self.warm.close()

    def hold(self) -> TaskProcess:
        self.users += 1
        return self

    def release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()


class TaskProcessCache:
    """Keeps one task process for each task in use, and a few more that were used recently.

    A task process stays while episodes of its task live, since their graders are forked from it.
    Only processes that are `shared` by many tasks keep spares, since others' might never be used.
    """

    def __init__(self, env_name: str, settings: RuntimeSettings, *, shared: bool) -> None:
        self._shared = shared
        self._env_name, self._settings, self._warned = env_name, settings, False
        self._task_processes: dict[tuple[str, str], TaskProcess] = {}

    def hold(self, zygote: WarmProcess, split: str, task: Task) -> TaskProcess:
        """Return the task's process, which the caller must release. It is built on first use."""

        async def build() -> WorkerProcess:
            process = await zygote.fork()
            try:
                warnings = await process.call("load", task, timeout=self._settings.env_timeout)
            except BaseException:
                process.release()
                raise
            for warning in warnings if not self._warned else ():
                log.warning("%s: %s", self._env_name, warning)
            self._warned |= bool(warnings)
            return process

        if (split, task.id) not in self._task_processes:
            warm = WarmProcess(f"task process of {task.id}", build)
            spares = SpareSandboxes(warm) if self._shared else None
            self._task_processes[split, task.id] = TaskProcess(warm, spares)
        return self._task_processes[split, task.id].hold()

    async def evict(self, *, everything: bool = False) -> None:
        """Close the unused task processes that have idled too long or exceed the limit."""
        unused = [item for item in self._task_processes.items() if everything or not item[1].users]
        unused.sort(key=lambda item: item[1].last_used, reverse=True)
        keep = 0 if everything else self._settings.max_templates
        stale = time.monotonic() - self._settings.idle_timeout
        evicted = [
            self._task_processes.pop(key)
            for rank, (key, task_process) in enumerate(unused)
            if rank >= keep or task_process.last_used < stale
        ]
        for task_process in evicted:
            await task_process.close()
