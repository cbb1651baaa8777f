"""Runs each episode in a process of its own, which is forked from a warm process.

A zygote has run `warm()`. A task process is a fork of the zygote that has run `load()` for one
task. An episode is a fork of its task process, and a branch is a fork of an episode.
A backend has a zygote of its own, from which only its trusted workers are forked.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import importlib.util
import logging
import zlib
from pathlib import Path

from forkgym.backend import backend_of
from forkgym.concurrency import gather_or_cancel
from forkgym.environment import Environment, Message, Task, overrides
from forkgym.errors import GymError
from forkgym.runtimes.close_episode_once import Closer
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.forking.copy_or_replay import CopyOrReplayInstance, ForkRules
from forkgym.runtimes.forking.shared_file_guard import SharingHistory
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.forkserver.backends.backend_instance import BackendInstance
from forkgym.runtimes.forkserver.backends.relay import BackendRelay
from forkgym.runtimes.forkserver.backends.worker_pool import WorkerPool, pool_size
from forkgym.runtimes.forkserver.process_instance import EpisodeOrigin, ProcessInstance
from forkgym.runtimes.forkserver.sandboxed_instance import SandboxedInstance
from forkgym.runtimes.forkserver.task_source import WorkerTaskSource
from forkgym.runtimes.forkserver.warm_processes import TaskProcessCache, WarmProcess
from forkgym.runtimes.forkserver.worker.sandbox import PARTS
from forkgym.runtimes.forkserver.worker_process import ProcessTree, WorkerProcess
from forkgym.runtimes.protocol import EnvInstance, Runtime
from forkgym.runtimes.settings import RuntimeSettings

log = logging.getLogger("forkgym")


class ForkServerRuntime(Runtime):
    """Implements `Runtime` for the isolations "process" and "sandbox"."""

    needs_processes = True

    def __init__(self, env_spec: EnvSpec, sample: Environment, settings: RuntimeSettings):
        self._env_spec, self._sample, self._settings = env_spec, sample, settings
        self.sandboxed = sample.isolation == "sandbox"
        self._missing_parts: list[str] = []
        self.task_source = source = WorkerTaskSource(env_spec, settings)
        self._launcher = source.launcher
        self._closer = Closer(env_spec.name, overrides(type(sample), "close"), settings)
        self._rules = ForkRules(
            always_replay=sample.branching == "replay",
            volatile=VolatileText(sample.volatile_patterns, env_spec.name),
            sharing=SharingHistory(env_spec.name),
            keeps_evidence=overrides(type(sample), "grade"),
        )
        self._zygotes: dict[str, WarmProcess] = {}
        self._process_trees: list[ProcessTree] = []
        self._backend = backend_of(type(sample))
        self._pools: dict[str, WorkerPool] = {}
        # Without load() all task processes are alike, and a few are enough to fork in parallel.
        shares = self._backend and not overrides(type(sample), "load")
        self._shared_task_processes = pool_size(settings) if shares else 0
        self._task_processes = TaskProcessCache(env_spec.name, settings, shared=bool(shares))

    async def start(self, split: str) -> None:
        if self.sandboxed:
            await self._check_sandbox()
        await self.task_source.install()
        zygotes = [self._zygote(split), *([self._pool(split).zygote] if self._backend else [])]
        await gather_or_cancel(zygote.ready() for zygote in zygotes)

    async def open(self, split: str, task: Task, seed: int) -> tuple[EnvInstance, list[Message]]:
        start = functools.partial(self._open, split, task, seed)
        if self.sandboxed:
            return await start()
        return await CopyOrReplayInstance.open(start, self._rules)

    async def _open(
        self, split: str, task: Task, seed: int
    ) -> tuple[ProcessInstance, list[Message]]:
        visible = dataclasses.replace(task, private={}) if self.sandboxed else task
        relay = None
        if self._backend:
            pool = self._pool(split)
            relay = BackendRelay(pool, await pool.new_world(task, seed))
        task_process = self._task_processes.hold(self._zygote(split), split, self._loaded(visible))
        origin = EpisodeOrigin(
            type(self._sample),
            task_process,
            task,
            visible,
            seed,
            self._settings,
            self._closer,
            self._rules.volatile,
            relay,
        )
        confined = BackendInstance if relay else SandboxedInstance
        instance = confined(origin) if self.sandboxed else ProcessInstance(origin)
        try:
            await self._task_processes.evict()
            return instance, await instance.reset()
        except BaseException:
            await self._closer.abandon(instance)
            raise

    async def tidy(self) -> None:
        await self._task_processes.evict()
        for pool in self._pools.values():
            pool.tidy()
        for process_tree in list(self._process_trees):
            process_tree.kill_strays()
            if not process_tree.members:  # Its zygote was lost, and its last episode has now ended.
                self._process_trees.remove(process_tree)
                await process_tree.stop()

    async def stop(self) -> None:
        await self._closer.stop()
        await self._task_processes.evict(everything=True)
        zygotes = [*self._zygotes.values(), *(pool.zygote for pool in self._pools.values())]
        await asyncio.gather(*(zygote.close() for zygote in zygotes))
        await asyncio.gather(*(process_tree.stop() for process_tree in self._process_trees))

    async def _check_sandbox(self) -> None:
        self._missing_parts = await self._launcher.run_once(
            "missing_sandbox_parts", timeout=self._settings.env_timeout
        )
        if self._missing_parts:
            lacks = "; and ".join(PARTS[part] for part in self._missing_parts)
            problem = (
                f"The sandbox of {self._env_spec.name} is incomplete. This system lacks {lacks}."
            )
            if self._settings.require_sandbox:
                raise GymError(f"{problem} Use a kernel that has it, or drop --require-sandbox.")
            log.warning("%s Pass --require-sandbox to refuse to start like this.", problem)

    def _loaded(self, task: Task) -> Task:
        """Return the task that the process from which `task`'s episodes are forked has loaded."""
        if not self._shared_task_processes:
            return task
        number = zlib.crc32(ascii(task.id).encode()) % self._shared_task_processes
        return Task(f"shared-{number}")

    def _pool(self, split: str) -> WorkerPool:
        assert self._backend
        name, title = self._sample.zygote_for(split), self._backend.__name__
        if name not in self._pools:
            build = functools.partial(self._start_zygote, "warm_backend", name)
            zygote = WarmProcess(f"zygote of {title}", build)
            self._pools[name] = WorkerPool(self._backend, zygote, self._settings)
        return self._pools[name]

    def _zygote(self, split: str) -> WarmProcess:
        name = self._sample.zygote_for(split)
        if name not in self._zygotes:
            sandbox = None
            if self.sandboxed:
                sandbox = (self._missing_parts, self._hidden_paths(), self._settings.code_memory)
            build = functools.partial(self._start_zygote, "warm", name, sandbox)
            self._zygotes[name] = WarmProcess(f"zygote of {self._env_spec.name}", build)
        return self._zygotes[name]

    async def _start_zygote(self, command: str, *arguments: object) -> WorkerProcess:
        process = await self._launcher.start(sandboxed=self.sandboxed)
        self._process_trees.append(process.process_tree)
        try:
            await process.call(command, *arguments, timeout=self._settings.env_timeout)
        except BaseException:
            process.release()
            raise
        return process

    def _hidden_paths(self) -> list[Path]:
        """Return the paths that a sandbox may not read, even inside the Python installation.

        The environment's source is among them, since it may hold or generate the gold answers.
        """
        built_in = importlib.util.find_spec("forkgym_envs")
        return [
            self._settings.state_dir,
            self._env_spec.cache_dir,
            *self._launcher.sources.values(),
            *filter(None, [self._env_spec.file]),
            *map(Path, (built_in and built_in.submodule_search_locations) or ()),
        ]
