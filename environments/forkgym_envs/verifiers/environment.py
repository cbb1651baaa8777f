"""Defines an environment whose tasks, loop and rewards are those of a verifiers environment.

verifiers has no `step`: it runs a whole episode and calls a model's URL as it goes. So each episode
here is a folder with a job in it. The agent in `agent.py` gives that job to verifiers, together
with the episode's URL, and verifiers leaves the rewards in the same folder.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forkgym import Action, Environment, GymError, Step, Task
from forkgym_envs.verifiers import jobs

PLAYED_BY_VERIFIERS = (
    "Only verifiers can play this episode, so it cannot be stepped or replayed. Start a run, and "
    "give it no agent of your own."
)


class Verifiers(Environment):
    """Run an environment of the library verifiers, with its own harness and rewards."""

    played_by = "forkgym_envs.verifiers.agent:verifiers"
    branching = "replay"
    notice = "verifiers runs its harness and tools as its config says, not in forkgym's sandbox."

    @dataclass
    class Options:
        taskset: str = ""
        python: str = sys.executable
        config: dict[str, Any] = field(default_factory=dict)
        select: dict[str, Any] = field(default_factory=dict)

    def __init__(self) -> None:
        options = self.options
        if not options.taskset:
            raise GymError("Name an installed taskset, as in --option taskset=glossary.")
        if not (python := shutil.which(os.path.expanduser(options.python))):
            raise GymError(f"The option python is {options.python}, which is not a program.")
        self._job = vars(options) | {"python": os.path.abspath(python)}
        self._described = _describe(json.dumps(self._job))
        self._seats: list[str] = self._described["seats"]
        keys = {seat: f"reward/{seat}" for seat in self._seats} if self._seats[1:] else {}
        vars(self).update(
            players=keys, reward_defaults=dict.fromkeys(["reward/success", *keys.values()], 0.0)
        )
        self._folder: Path | None = None

    def tasks(self, split: str) -> list[Task]:
        return [Task(str(data["idx"]), private=data) for data in self._described["tasks"]]

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        raise GymError("A verifiers taskset loads its own data. Leave --data out.")

    def reset(self, task: Task, seed: int) -> str:
        self._folder = Path(tempfile.mkdtemp(prefix=jobs.FOLDER_PREFIX))
        jobs.write(self._folder, self._job | {"seats": self._seats, "task": dict(task.private)})
        return f"{jobs.OBSERVATION}{self._folder}"

    def step(self, action: Action) -> Step:
        """End the episode. The agent takes this one step when verifiers has finished."""
        if not (traces := self._traces()):
            raise GymError(PLAYED_BY_VERIFIERS)
        return Step("", done=True, info={"traces": traces})

    def reward(self) -> dict[str, float]:
        """Give each seat the mean reward of its traces, and the rollout that of the first seat."""
        traces, rewards = self._traces(), dict(self.reward_defaults)
        for key, seat in zip(rewards, [self._seats[0], *self.players], strict=True):
            if own := [trace["reward"] for trace in traces if trace["seat"] == seat]:
                rewards[key] = sum(own) / len(own)
        return rewards

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _traces(self) -> list[dict[str, Any]]:
        """Return the scored traces, or none if verifiers has not been started."""
        if not (self._folder and jobs.has_started(self._folder)):
            return []
        traces: list[dict[str, Any]] = jobs.result(self._folder)["traces"]
        return traces


@functools.cache
def _describe(job: str) -> dict[str, Any]:
    """List the seats and the tasks. The result is cached, so this runs once in a service."""
    with tempfile.TemporaryDirectory(prefix=jobs.FOLDER_PREFIX) as name:
        jobs.write(folder := Path(name), json.loads(job))
        jobs.run(folder, {})
        return jobs.result(folder)
