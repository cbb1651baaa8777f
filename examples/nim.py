"""The model plays Nim against itself: take one to three stones, and whoever takes the last wins."""

import re

from forkgym import Action, Environment, Step, Task

RULES = "You play Nim. Take 1, 2 or 3 stones. Whoever takes the last stone wins."


class Nim(Environment):
    reward_defaults = {"reward/success": 0.0, "reward/second": 0.0}
    players = {"first": "reward/success", "second": "reward/second"}

    def tasks(self, split: str) -> list[Task]:
        return [Task(str(stones), {"stones": stones}) for stones in (5, 6, 7)]

    def reset(self, task: Task, seed: int) -> str:
        self.stones, self.mover, self.waiting = task.data["stones"], "first", "second"
        self.winner = ""
        return self._question()

    def step(self, action: Action) -> Step:
        number = re.search(r"\b[123]\b", action.text)
        if not number or int(number[0]) > self.stones:
            self.winner = self.waiting
            return Step("That is not a move, so you lose.", done=True, reward=-0.5)
        self.stones -= int(number[0])
        if not self.stones:
            self.winner = self.mover
            return Step("You win.", done=True)
        self.mover, self.waiting = self.waiting, self.mover
        return Step(self._question(), player=self.mover, info={"stones": self.stones})

    def reward(self) -> dict[str, float]:
        return {key: float(name == self.winner) for name, key in self.players.items()}

    def solution(self, task: Task) -> list[str]:
        return [str(task.data["stones"] - 4), "1", "3"]

    def _question(self) -> str:
        return f"{RULES} There are {self.stones} stones. How many do you take?"
