"""Runs the checks of a machine on one node of a Ray cluster. Only --ray imports this module."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forkgym.checking.environment_under_test import Broken
from forkgym.environment import Task
from forkgym.episodes.environment_discovery import served_name
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import GymError
from forkgym.runtimes.container.launcher_process import stop_launchers
from forkgym.runtimes.protocol import References
from forkgym_servers.cluster.actor_calls import Actor, Callee, on_node
from forkgym_servers.cluster.worker_config import WorkerConfig, signatures
from forkgym_servers.doctor import environments, gpus, host, kernels, nvidia_smi
from forkgym_servers.doctor.protocol import Check, Line, run_check
from forkgym_servers.doctor.setup_under_test import Options, SetupUnderTest

ANSWER_SECONDS = 120.0
LEAVE_SECONDS = 20.0


class Assignment(NamedTuple):
    """A node plays this task of an environment, which must have the service's signature."""

    split: str
    task: Task
    references: References
    signature: dict[str, object]


class NodeActor(Callee):
    """This actor runs the checks on its node, and later removes what the engines wrote there."""

    async def start(self, config: WorkerConfig, scratch: Path, has_gpus: bool) -> None:
        config.adopt()
        if has_gpus and not os.environ.get("CUDA_VISIBLE_DEVICES"):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides them from an actor with none.
        self._config, self._scratch, self._has_gpus = config, scratch, has_gpus
        folders = (scratch, *scratch.parents)
        self._new_folders = [folder for folder in folders if not os.path.lexists(folder)]

    async def examine(self, options: Options, assignments: dict[str, Assignment]) -> list[Line]:
        async with contextlib.AsyncExitStack() as cleanup:
            setup = SetupUnderTest(
                [*assignments], self._config.settings, options, self._scratch, cleanup, True
            )
            return [await run_check(check, setup) for check in self._checks(setup, assignments)]

    async def gpu_memory(self) -> dict[str, int]:
        return await nvidia_smi.used_memory() if self._has_gpus else {}

    async def leave(self) -> None:
        """Stop any checks, and remove this node's own copy of the scratch folder."""
        if others := [task for task in self._calls.values() if task is not asyncio.current_task()]:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
        await asyncio.to_thread(stop_launchers)
        if self._new_folders:
            shutil.rmtree(self._scratch, ignore_errors=True)
        for folder in self._new_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _checks(self, setup: SetupUnderTest, assignments: dict[str, Assignment]) -> Iterator[Check]:
        if self._has_gpus:
            yield from (*gpus.checks(setup), *kernels.checks(setup))
        yield from host.checks(setup)
        yield from (check for check in environments.checks(setup) if check.name == "sandbox")
        for spec, assignment in assignments.items():
            fix = "Give the node the environment's code, packages and data, at the same paths."
            play = partial(_play, spec, assignment)
            yield Check("data", play, fix, environments.INSTALL_SECONDS, served_name(spec))


class RemoteNode:
    """The command reaches one node's actor through this class."""

    def __init__(self, node: dict[str, Any], setup: SetupUnderTest) -> None:
        self.label = f"{node['NodeManagerAddress']}/{node['NodeID'][:8]}"
        self._has_cpus, has_gpus = (bool(node["Resources"].get(kind)) for kind in ("CPU", "GPU"))
        self._actor = Actor(NodeActor, "The node", scheduling_strategy=on_node(node["NodeID"]))
        config = WorkerConfig.of([*setup.started], setup.settings)
        self._started = asyncio.create_task(
            self._actor.call("start", config, setup.scratch, has_gpus, timeout=ANSWER_SECONDS)
        )
        self._tasks = [self._started]

    def begin_checks(self, setup: SetupUnderTest) -> None:
        assignments = {
            spec: Assignment(split, task, references, _signature(env, setup))
            for spec, (env, split, task, references) in setup.started.items()
            if self._has_cpus
        }
        self._tasks.append(asyncio.create_task(self._call("examine", setup.options, assignments)))

    async def lines(self) -> list[Line]:
        return list(await self._tasks[-1])

    async def gpu_memory(self) -> dict[str, int]:
        return dict(await self._call("gpu_memory", timeout=ANSWER_SECONDS))

    async def leave(self) -> None:
        if self._started.done():
            with contextlib.suppress(GymError):
                await self._call("leave", timeout=LEAVE_SECONDS)
        self._actor.give_up("was stopped")
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        await asyncio.shield(self._started)
        return await self._actor.call(method, *arguments, timeout=timeout)


def _signature(env: ServedEnvironment, setup: SetupUnderTest) -> dict[str, object]:
    return signatures({env.name: env}, setup.settings)[env.name]


async def _play(spec: str, assignment: Assignment, setup: SetupUnderTest) -> str:
    """Start an environment as a worker does, with a task from the service, and play that task."""
    split, task, references, expected = assignment
    environments.require_isolation(env := environments.load_alone(spec, setup), setup)
    signature = _signature(env, setup)
    if differences := [what for what in expected if signature[what] != expected[what]]:
        raise Broken(
            f"It differs from the service's in its {differences[0]}.",
            "Install the same code on every node.",
        )
    try:
        await env.runtime.start(split)
        if env.models.names:  # Only the service has the keys of second models.
            return "It started."
        subject = environments.subject_of(env, split, {task.id: task}, setup)
        subject.references = {task.id: references}
        return await environments.play_solutions(subject, "the tasks")
    finally:
        await env.stop()
