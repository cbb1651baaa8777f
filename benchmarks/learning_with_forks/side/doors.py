"""A corridor of rooms, each with two numbered doors, of which only the larger leads on."""

import itertools
import random
from dataclasses import dataclass

from forkgym import Action, Environment, Step, Task

SIZES = {"train": 1000, "test": 100}
# Without an example, the model explains itself and never opens a door.
OPENING = [
    {"role": "system", "content": "Reply with the larger number."},
    {"role": "user", "content": "2 or 7?"},
    {"role": "assistant", "content": "7"},
]


class Doors(Environment):
    """The reward is 1 for leaving the last room. A wrong door ends the episode with 0."""

    @dataclass
    class Options:
        rooms: int = 6

    reward_defaults = {"reward/success": 0.0}
    splits = tuple(SIZES)

    def tasks(self, split: str) -> list[Task]:
        return [self._task(f"{split}-{number}") for number in range(SIZES[split])]

    def _task(self, task_id: str) -> Task:
        pairs = list(itertools.permutations(range(1, 10), 2))
        return Task(task_id, {"rooms": random.Random(task_id).choices(pairs, k=self.options.rooms)})

    def reset(self, task: Task, seed: int) -> list[dict[str, str]]:
        self.ahead = list(task.data["rooms"])
        return [*OPENING, {"role": "user", "content": self._question()}]

    def step(self, action: Action) -> Step:
        if action.text.strip() != str(max(self.ahead[0])):
            return Step("Wrong.", done=True)
        self.ahead.pop(0)
        return Step(self._question()) if self.ahead else Step("You are out.", done=True)

    def reward(self) -> dict[str, float]:
        return {"reward/success": float(not self.ahead)}

    def solution(self, task: Task) -> list[str]:
        return [str(max(doors)) for doors in task.data["rooms"]]

    def _question(self) -> str:
        return "{} or {}?".format(*self.ahead[0])
