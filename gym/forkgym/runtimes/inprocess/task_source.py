"""Lists an environment's tasks and solutions inside the service's process."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forkgym.environment import Action, Task
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.env_adapter.plain_results import (
    GroupScore,
    checked_actions,
    checked_attempts,
    checked_tasks,
    plain_group_rewards,
)
from forkgym.runtimes.inprocess.environment_method_executor import EpisodeExecutor
from forkgym.runtimes.inprocess.service_connection import serving_calls
from forkgym.runtimes.protocol import EnvironmentFailure, References
from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope
from forkgym.runtimes.settings import RuntimeSettings

REFERENCE_METHODS = {"solution": checked_actions, "wrong_solutions": checked_attempts}


class InProcessTaskSource:
    """Implements `TaskSource` with a new environment instance for each call."""

    def __init__(self, env_spec: EnvSpec, settings: RuntimeSettings) -> None:
        self._env_spec, self._timeout = env_spec, settings.env_timeout

    async def install(self) -> None:
        await self._run_once("install")

    async def prepare(self, source: str | None) -> None:
        await self._run_once("prepare", source)

    async def tasks(self, split: str) -> list[Task]:
        tasks: list[Task] = await self._run_once("tasks", split, then=checked_tasks)
        return tasks

    def as_listed(self, task: Task) -> Task:
        return task

    async def solutions(self, tasks: Sequence[Task]) -> list[list[Action]]:
        with contextlib.closing(EpisodeExecutor(self._timeout)) as executor:
            environment = await executor.call(self._env_spec.build)
            return [
                await executor.call(environment.solution, task, then=checked_actions)
                for task in tasks
            ]

    async def references(self, tasks: Sequence[Task]) -> list[References]:
        found = [References() for _ in tasks]
        with contextlib.closing(EpisodeExecutor(self._timeout)) as executor:
            environment = await executor.call(self._env_spec.build)
            for task, references in zip(tasks, found, strict=True):
                for method, check in REFERENCE_METHODS.items():
                    try:
                        result = await executor.call(getattr(environment, method), task, then=check)
                        setattr(references, method, result)
                    except EnvironmentFailure as error:
                        references.errors[method] = error
        return found

    async def score_group(
        self, task: Task, rollouts: Sequence[Mapping[str, Any]]
    ) -> list[GroupScore]:
        with contextlib.closing(EpisodeExecutor(self._timeout)) as executor:
            environment, scope = await executor.call(self._env_spec.build), call_scope.get()
            calls = serving_calls(scope, "grade", environment) if scope else None
            async with calls or contextlib.nullcontext():
                scores: list[GroupScore] = await executor.call(
                    environment.score_group, task, copy.deepcopy(rollouts), then=plain_group_rewards
                )
        return scores

    async def _run_once(
        self, method: str, *arguments: Any, then: Callable[[Any], Any] | None = None
    ) -> Any:
        with contextlib.closing(EpisodeExecutor(self._timeout)) as executor:
            environment = await executor.call(self._env_spec.build)
            return await executor.call(getattr(environment, method), *arguments, then=then)
