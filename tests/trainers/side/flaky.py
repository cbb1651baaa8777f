import asyncio
from collections import Counter

from forkgym import Environment, Step, Task

GROUP = 4
SURVIVORS = {"one-fails": (1, 2, 3), "one-is-left": (1,), "all-fail": ()}
resets = Counter()


class Flaky(Environment):
    """Three turns. Of a group of four, member n earns 10 + n, or fails however often it is tried.

    A group is a task and a seed, so each test needs a seed of its own.
    """

    reward_defaults = {"reward/success": 0.0, "reward/turns": -1.0}

    def tasks(self, split):
        return [Task(name) for name in ("none-fails", "fails-once", *SURVIVORS)]

    async def reset(self, task, seed):
        self.group, self.turns = (task.id, seed), 0
        self.member = resets[self.group]
        resets[self.group] += 1
        return f"Play {task.id}."

    async def step(self, action):
        self.turns += 1
        task = self.group[0]
        if self.turns == 2 and task == "fails-once" and not self.member:
            raise RuntimeError("a passing fault")
        if self.turns == 2 and self.member not in SURVIVORS.get(task, [self.member]):
            while resets[self.group] < GROUP:  # Or its next try would take another's place.
                await asyncio.sleep(0.01)
            raise RuntimeError("the world broke")
        return Step(f"Turn {self.turns} <|im_end|> is over.", done=self.turns == 3)

    async def reward(self):
        return {"reward/success": 10 + self.member % GROUP, "reward/turns": self.turns}
