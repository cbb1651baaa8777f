import os
from dataclasses import dataclass
from pathlib import Path

from forkgym import Environment, Step, Task


class Safe(Environment):
    """Opens for one digit a turn: 1, 2, 3 and so on. Any other reply ends the episode unsolved.

    A task's id is its length and a name. Each right digit earns a turn reward of its value.
    """

    @dataclass
    class Options:
        ids: str = "4a"
        journal: str = ""
        noisy: bool = False
        padding: int = 0

    async def tasks(self, split):
        return [Task(name) for name in self.options.ids.split()]

    async def reset(self, task, seed):
        self.length, self.dialed = int(task.id[0]), 0
        return f"Safe {task.id} of seed {seed}. At 0."

    async def step(self, action):
        if self.options.journal:
            with Path(self.options.journal).open("a") as journal:
                journal.write(action.text + "\n")
        if action.text == "bug":
            raise ValueError("a bug")
        if action.text == "wait":
            return Step(f"At {self.dialed}.")
        if not action.text.endswith(str(self.dialed + 1)):
            return Step("Alarm.", done=True)
        self.dialed += 1
        noise = os.urandom(4).hex() * self.options.noisy + "." * self.options.padding
        seen = f"{noise}At {self.dialed}."
        return Step(seen, done=self.dialed == self.length, reward=float(self.dialed))

    async def reward(self):
        return {"reward/success": float(self.dialed == self.length)}

    async def solution(self, task):
        digits = [f"given {n + 1}" for n in range(int(task.id[0]))]
        return {
            "wrong": [digits[0], "given 9", *digits[2:]],
            "buggy": [digits[0], "bug", *digits[2:]],
            "spare": [*digits, "given 8", "given 9"],
            "none": None,
        }.get(task.id[1:], digits)


class RankedSafe(Safe):
    reward_defaults = {"reward/success": 0.0, "reward/opened": 0.0}

    def score_group(self, task, rollouts):
        return [{"reward/opened": sum(r["reward"] for r in rollouts)}] * len(rollouts)


class ManySafes(Safe):
    """Has a million tasks, of which every fourth has `half` in its name."""

    async def tasks(self, split):
        return [Task(f"2{'easy' if n % 4 else 'half'}{n}") for n in range(10**6)]


class ReplayedSafe(Safe):
    branching = "replay"
