"""Lists an environment's tasks and solutions in short-lived worker processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.environment import Action, Task
from forkgym.episode import action_from
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.env_adapter.plain_results import GroupScore
from forkgym.runtimes.forkserver.grader_process import parse_rewards
from forkgym.runtimes.forkserver.pickled_tasks import pickled_task, task_from_worker
from forkgym.runtimes.forkserver.venvs import exclusive
from forkgym.runtimes.forkserver.worker_launcher import WorkerLauncher
from forkgym.runtimes.protocol import EnvironmentFailure, References
from forkgym.runtimes.settings import RuntimeSettings


class WorkerTaskSource:
    """Implements `TaskSource` with a new worker process for each call."""

    def __init__(self, env_spec: EnvSpec, settings: RuntimeSettings) -> None:
        self._cache_dir, self._timeout = env_spec.cache_dir, settings.env_timeout
        self.launcher = WorkerLauncher(env_spec, settings)

    async def install(self) -> None:
        async with exclusive(self._cache_dir / "install.lock"):
            await self._run_once("install")

    async def prepare(self, source: str | None) -> None:
        async with exclusive(self._cache_dir / "prepare.lock"):
            await self.launcher.run_once("prepare", source, timeout=None)  # The user is watching.

    async def tasks(self, split: str) -> list[Task]:
        return [task_from_worker(*fields) for fields in await self._run_once("tasks", split)]

    def as_listed(self, task: Task) -> Task:
        return pickled_task(task)

    async def solutions(self, tasks: Sequence[Task]) -> list[list[Action]]:
        solutions = await self._run_once("solutions", list(tasks))
        return [[action_from(message) for message in messages] for messages in solutions]

    async def references(self, tasks: Sequence[Task]) -> list[References]:
        return [
            References(
                list(map(action_from, solution)),
                [list(map(action_from, attempt)) for attempt in wrong],
                {method: EnvironmentFailure.reported(error) for method, error in errors.items()},
            )
            for solution, wrong, errors in await self._run_once("references", list(tasks))
        ]

    async def score_group(
        self, task: Task, rollouts: Sequence[Mapping[str, Any]]
    ) -> list[GroupScore]:
        scores = await self._run_once("score_group", task, rollouts)
        return [GroupScore(*map(parse_rewards, score)) for score in scores]

    async def _run_once(self, command: str, *arguments: Any) -> Any:
        return await self.launcher.run_once(command, *arguments, timeout=self._timeout)
