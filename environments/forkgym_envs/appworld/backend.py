"""Defines AppWorld's trusted side. The service can import this module without `appworld`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkgym import Backend, Refused, Task
from forkgym_envs.appworld import api_call_log, installation, sql_log
from forkgym_envs.appworld.api_messages import unpack_call
from forkgym_envs.appworld.dataset_reader import APPS

if TYPE_CHECKING:
    from forkgym_envs.appworld.simulator.simulation import Simulation


class Evidence(Mapping[str, list[Any]]):
    """Maps each app that an episode changed to its `[sql, parameters, executemany]` statements."""

    def __init__(self, simulation: Simulation, world: sql_log.World) -> None:
        self._simulation, self._world = simulation, world

    def passed_requirements(self, task: Task) -> list[str]:
        """Run the task's evaluator, and return the requirements whose tests pass."""
        return self._simulation.grade(task, self._world)

    def __getitem__(self, app: str) -> list[Any]:
        if statements := list(map(json.loads, sql_log.lines(self._world, app))):
            return statements
        raise KeyError(app)

    def __iter__(self) -> Iterator[str]:
        return (app for app in APPS if sql_log.end(self._world, app).calls)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class AppWorldBackend(Backend):
    """Holds the apps, answers the API calls of many episodes, and grades them."""

    functions = ("call_api", "report_attempt")
    # Its source holds the key that signs tokens, and the password of the apps' own mailboxes.
    hidden_packages = ("appworld",)

    _simulation: Simulation

    def warm(self, zygote: str) -> None:
        installation.point_appworld_at(Path(zygote))
        from forkgym_envs.appworld.simulator.simulation import Simulation

        self._simulation = Simulation(Path(zygote), self.uncharged)
        self._task_folders = Path(zygote, "data", "tasks")

    def call_api(self, call: bytes) -> bytes:
        reply = self._simulation.call(self.task, self.world, call)
        if getattr(self.options, "log_api_calls", False):  # A subclass may replace `Options`.
            api_call_log.append(self.world, unpack_call(call)[0])
        return reply

    def report_attempt(self) -> None:
        raise Refused("The shell refused an attempt to get past the APIs.")

    def grade(self) -> Any:
        """Return the evidence from which `AppWorld.grade` computes the rewards."""
        return Evidence(self._simulation, self.world)

    def stock_output_files(self) -> dict[str, str]:
        """Return the files that stock would have saved of the world, for an export."""
        from forkgym_envs.appworld.simulator import stock_output_files

        return stock_output_files.files(self._task_folders / self.task.id / "dbs", self.world)
