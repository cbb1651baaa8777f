"""A running total that agents add to, with tools that start sub-agents and keep their forks."""

import functools
import os
import time
from dataclasses import dataclass

from forkgym import Delegation, Environment, Step, Subagent, Task


class Team(Environment):
    reward_defaults = {"reward/success": 0.0}
    subagent_worlds = ("shared", "fork")

    @dataclass
    class Options:
        bonus: int = 0

    def add(self, n: int) -> str:
        """Add to the total, unseen."""
        self.total += n
        return "Added."

    def look(self, padding: int = 0) -> str:
        """Show the total."""
        return f"The total is {self.total}." + "~" * padding

    def ask(self, goals: list[str], worlds: list[str], only: list[str] | None = None) -> Delegation:
        """Start a sub-agent for each goal."""
        pairs = zip(goals, worlds, strict=True)
        return Delegation([Subagent(f"Goal {g}.", world=w, tools=only) for g, w in pairs])

    def keep(self, names: list[str]) -> Delegation:
        """Keep forks."""
        return Delegation(keep=names)

    def best(self, goals: list[str]) -> Delegation:
        """Try each goal on a fork, and keep the one with the longest answer."""
        subagents = [Subagent(f"Goal {goal}.", world="fork") for goal in goals]
        return Delegation(subagents, then=functools.partial(self._keep_best, len))

    def _keep_best(self, key, results):
        return Delegation(keep=[max(results, key=lambda result: key(result.text)).agent])

    def misuse(self, how: str) -> Delegation:
        """Do something that an environment or a policy should not."""
        if how == "hang":
            time.sleep(600)
        if how == "retool":
            submit = {"type": "function", "function": {"name": "submit", "parameters": {}}}
            return Step("Only submit is left.", tools=[submit])
        if how == "dawdle":
            time.sleep(1)
            return "At last."
        if how == "exit":
            os._exit(1)
        if how == "raise":
            raise ValueError("a bug")
        return {
            "loop": Delegation(then=self._again),
            "exit later": Delegation([Subagent("Goal a.")], then=self._exit),
            "closure": Delegation(then=lambda results: self.total),
            "world": Delegation([Subagent("Goal a.", world="moon")]),
            "prompt": Delegation([Subagent([{"role": "system", "content": "?"}])]),
            "bare": Delegation(Subagent("Goal a.")),
            "keep": Delegation(keep="main.1"),
        }[how]

    def _again(self, results):
        return Delegation(then=self._again)

    def _exit(self, results):
        os._exit(1)

    def submit(self) -> Step:
        """End the episode."""
        return Step("Submitted.", done=True)

    tools = (add, look, ask, keep, best, misuse, submit)

    def tasks(self, split):
        return [Task("sum")]

    def reset(self, task, seed):
        self.total = 0
        return "Goal main."

    def step(self, action):
        return self.call_tools(action) if action.tool_calls else Step("Bye.", done=True)

    def reward(self):
        return {"reward/success": self.total + self.options.bonus}


class AsyncTeam(Team):
    async def step(self, action):
        return await self.call_tools_async(action) if action.tool_calls else Step("Bye.", done=True)


class ReplayedTeam(Team):
    branching = "replay"


class ForkedTeam(Team):
    isolation = "process"


class SandboxedTeam(Team):
    isolation = "sandbox"


class ContainedTeam(AsyncTeam):
    isolation = "container"


class AdvisedTeam(Team):
    """A second model, which never repeats itself, answers each `look`."""

    second_models = ("user",)

    def look(self, padding: int = 0) -> str:
        """Ask for advice."""
        return self.ask_model("user", [{"role": "user", "content": "Well?"}]).text


class ReviewedTeam(AdvisedTeam):
    """A second model reviews any total but 0."""

    def look(self, padding: int = 0) -> str:
        """Have the total reviewed."""
        request = [{"role": "user", "content": f"Is {self.total} small?"}]
        return self.ask_model("user", request).text if self.total else "yes"


class Chorus(Environment):
    """Passes each reply of the main agent on to sub-agents, so any model will have some."""

    subagent_worlds = ("shared", "fork")

    def tasks(self, split):
        return [Task("song")]

    def reset(self, task, seed):
        self.lines = 0
        return "Write a line of a song."

    def step(self, action):
        if action.agent == "main" and action.results is None:
            prompt = f"Go on with this song: {action.text}"
            singers = [Subagent(prompt), Subagent(prompt, world="fork", action_marker="e")]
            return Step([], delegation=Delegation(singers))
        self.lines += 1
        heard = " ".join(result.text for result in action.results or ())
        return Step(f"{heard} {'La la la. ' * 40}Write the next line.")

    def reward(self):
        return {"reward/success": self.lines}


class RatedTeam(Team):
    def score_group(self, task, rollouts):
        """Reward each sub-agent with the length of its answer."""
        return [
            {"agents": {a["name"]: len(a["messages"][-1]["content"]) for a in r["agents"][1:]}}
            for r in rollouts
        ]


class SharedOnly(Team):
    subagent_worlds = ("shared",)


class Undeclared(Team):
    subagent_worlds = ()


class UndeclaredSandbox(Undeclared):
    isolation = "sandbox"
