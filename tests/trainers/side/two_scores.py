from forkgym import Environment, Step, Task


class TwoScores(Environment):
    """One turn, with a total of 5. One score has the name that slime gives the total."""

    reward_defaults = {"reward": 0.0, "reward/success": 0.0}

    def tasks(self, split):
        return [Task("only")]

    async def reset(self, task, seed):
        return "Play."

    async def step(self, action):
        return Step("Over.", done=True)

    async def reward(self):
        return {"reward": 2, "reward/success": 5}
