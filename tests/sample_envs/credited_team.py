"""Sub-agents that earn rewards for their turns, and rewards of their own."""

import math

from forkgym import Delegation, Environment, Step, Subagent, Task


class Earners(Environment):
    subagent_worlds = ("shared", "fork")

    def earn(self, n: int) -> Step:
        """Earn a reward for this turn."""
        self.total += n
        return Step("Earned.", reward=n)

    def ask(self, goals: list[str], worlds: list[str]) -> Delegation:
        """Start a sub-agent for each goal."""
        pairs = zip(goals, worlds, strict=True)
        return Delegation([Subagent(f"Goal {goal}.", world=world) for goal, world in pairs])

    tools = (earn, ask)

    def tasks(self, split):
        return [Task("only")]

    def reset(self, task, seed):
        self.total = 0
        return "Goal main."

    def step(self, action):
        return self.call_tools(action) if action.tool_calls else Step("Bye.", done=True)

    def reward(self):
        return {"reward/success": self.total}


class EarnersOnce(Earners):
    """Only the first to earn gets a reward, which the observation does not show."""

    def earn(self, n: int) -> Step:
        """Earn a reward, unless somebody has."""
        reward, self.total = 0 if self.total else n, n
        return Step("Earned.", reward=reward)

    def keep(self, names: list[str]) -> Delegation:
        """Keep forks."""
        return Delegation(keep=names)

    tools = (earn, Earners.ask, keep)


class Judged(Earners):
    """A sub-agent earns the number that it answers with."""

    def score_group(self, task, rollouts):
        return [{"agents": dict(map(self.judge, each["agents"][1:]))} for each in rollouts]

    def judge(self, agent):
        answer = agent["messages"][-1]["content"]
        odd = {"misnamed": ("main.7", 1), "infinite": (agent["name"], math.inf)}
        return odd.get(answer) or (agent["name"], float(answer))


class ForkedJudged(Judged):
    isolation = "process"
