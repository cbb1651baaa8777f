from dataclasses import dataclass

from forkgym import Environment, Step, Task


class Chores(Environment):
    """Has three chores. `one` does one, `all` does them all, and `bye` ends the episode.

    A task's id is its reference solution. Unless the option `scored` says otherwise, the reward is
    1 as soon as no chore is left.
    """

    @dataclass
    class Options:
        ids: str = "all-bye"
        scored: str = "finished"

    reward_defaults = {"reward/chores": 0.0}

    async def tasks(self, split):
        return [Task(name) for name in self.options.ids.split()]

    async def reset(self, task, seed):
        self.done = 0
        return "0 done."

    async def step(self, action):
        self.done = min(self.done + {"one": 1, "all": 3}.get(action.text, 0), 3)
        return Step(f"{self.done} done.", done=action.text == "bye")

    async def reward(self):
        scores = {"finished": self.done == 3, "counted": self.done, "unless_lost": 1}
        scores["share"] = self.done / 3
        return {"reward/chores": float(scores[self.options.scored])}

    async def solution(self, task):
        return task.id.split("-")
