"""forkgym's side of each workload."""

import functools
import json
import os
from pathlib import Path

from forkgym import Action, Environment, Step, Task


class Blocking(Environment):
    """A counter that never ends."""

    splits = ("train", "many")

    def tasks(self, split: str) -> list[Task]:
        return [Task(str(number)) for number in range(1000 if split == "train" else 65536)]

    def reset(self, task: Task, seed: int) -> str:
        self.total = 0
        return "Count."

    def step(self, action: Action) -> Step:
        self.total += int(action.text) if action.text.isdecimal() else 0
        return Step(str(self.total))

    def reward(self) -> dict[str, float]:
        return {"reward/success": float(self.total > 0)}


class Async(Blocking):
    async def reset(self, task: Task, seed: int) -> str:
        return super().reset(task, seed)

    async def step(self, action: Action) -> Step:
        return super().step(action)

    async def reward(self) -> dict[str, float]:
        return super().reward()


@functools.cache
def workload() -> dict:
    return json.loads(Path(os.environ["BENCHMARK_WORKLOAD"]).read_text())


class Passages(Environment):
    """Shows one passage a turn. A split is named for its number of turns."""

    @property
    def splits(self) -> list[str]:
        return [str(length) for length in workload()["lengths"]]

    def tasks(self, split: str) -> list[Task]:
        return [Task(str(n), {"first": n, "length": int(split)}) for n in range(8192)]

    def reset(self, task: Task, seed: int) -> str:
        self.at, self.last = task.data["first"], task.data["first"] + task.data["length"]
        return self._passage()

    def step(self, action: Action) -> Step:
        self.at += bool(action.text)
        return Step("Done.", done=True) if self.at == self.last else Step(self._passage())

    def reward(self) -> dict[str, float]:
        return {"reward/success": float(self.at == self.last)}

    def _passage(self) -> str:
        observations = workload()["observations"]
        return observations[self.at % len(observations)]["text"]


class NewPrompts(Passages):
    """Begins with the group's seed, so that no two groups have the same prompt."""

    def reset(self, task: Task, seed: int) -> str:
        return f"{seed}\n{super().reset(task, seed)}"
