"""Environments with rewards for turns, with players, and with rewards for whole groups."""

import asyncio
import math

from forkgym import Environment, Step, Task


class Coins(Environment):
    """Each reply is a digit, which its turn earns. A 0 ends it all, and three turns win."""

    def tasks(self, split):
        return [Task("only", private={"secret": 7})]

    def reset(self, task, seed):
        self.turns = 0
        return "Go."

    def step(self, action):
        self.turns += 1
        odd = {"nan": math.nan, "text": "1"}
        reward = odd.get(action.text, int(action.text) if action.text in [*"0123456789"] else None)
        player = "nobody" if action.text == "pass" else None
        done = action.text == "0"
        return Step("Go.", done, reward=reward, player=player, info={"turn": self.turns})

    def reward(self):
        return {"reward/success": float(self.turns > 2)}


class ForkedCoins(Coins):
    isolation = "process"


class SandboxedCoins(Coins):
    isolation = "sandbox"


class DoubledCoins(Coins):
    def step(self, action):
        step = super().step(action)
        return Step(step.observation, step.done, reward=2 * step.reward, info=step.info)


class GradedCoins(Environment):
    isolation = "sandbox"
    tasks, reset, step = Coins.tasks, Coins.reset, Coins.step

    def evidence(self):
        return self.turns

    def grade(self, task, evidence):
        return {"reward/success": 0.0}


class Auction(Environment):
    """A seller names a price, and two bidders each bid with a tool. Each earns what it says."""

    reward_defaults = dict.fromkeys(("reward/success", "reward/one", "reward/two"), 0.0)
    players = {"seller": "reward/success", "bidder:1": "reward/one", "bidder:2": "reward/two"}

    def tasks(self, split):
        return [Task("only")]

    def reset(self, task, seed):
        self.said = []
        return "Name a price."

    def say(self, amount: int):
        """Say an amount."""
        self.said.append(amount)
        if len(self.said) == 3:
            return Step("Sold.", done=True, reward=amount)
        brief = [{"role": "system", "content": "You bid."}, {"role": "user", "content": "Bid."}]
        return Step(brief, player=f"bidder:{len(self.said)}", reward=amount)

    tools = (say,)

    def step(self, action):
        return self.call_tools(action)

    def reward(self):
        return dict(zip(self.reward_defaults, self.said, strict=False))


class SandboxedAuction(Auction):
    isolation = "sandbox"


class Misnamed(Coins):
    players = {"x": "reward/succes"}


class Contest(Environment):
    """The longer an answer is, the more of the others it beats."""

    reward_defaults = {"reward/success": 0.0, "reward/length": 0.0}

    def tasks(self, split):
        return [Task("only", private={"prize": 2.0})]

    def reset(self, task, seed):
        self.length = 0
        return "Write."

    def step(self, action):
        if action.text == "crash":
            raise RuntimeError("The pen broke.")
        self.length = len(action.text)
        return Step("Thanks.", done=True)

    def reward(self):
        return {"reward/length": self.length}

    def solution(self, task):
        return ["A longer answer than most."]

    async def score_group(self, task, rollouts):
        lengths = [rollout["rewards"]["reward/length"] for rollout in rollouts]
        match rollouts[0]["messages"][1:2] and rollouts[0]["messages"][1]["content"]:
            case "raise":
                raise RuntimeError("The judge is out.")
            case "hang":
                await asyncio.Event().wait()
            case "short":
                return [{}]
            case "nan":
                return [{"reward/success": math.nan} for _ in rollouts]
            case "key":
                return [{"reward/rank": 1} for _ in rollouts]
            case "numbers":
                return lengths
        rollouts[0]["messages"].clear()  # This is a copy, so no harm is done.
        beaten = [sum(own > other for other in lengths) for own in lengths]
        return [{"reward/success": task.private["prize"] * count} for count in beaten]


class SandboxedContest(Contest):
    isolation = "sandbox"


class ReversedContest(Contest):
    async def score_group(self, task, rollouts):
        return [{"reward/success": -rollout["rewards"]["reward/length"]} for rollout in rollouts]


class StrictContest(Contest):
    def score_group(self, task, rollouts):
        fields = {"messages", "reward", "rewards", "stop_reason", "incidents", "info", "timings"}
        assert all(rollout.keys() == fields | {"turns"} for rollout in rollouts)
        return [{"reward/success": 1 - each["incidents"].get("cut_off", 0)} for each in rollouts]


class PairwiseContest(Contest):
    def score_group(self, task, rollouts):
        return [{"reward/success": 1 / (len(rollouts) - 1)} for _ in rollouts]


class JudgedContest(Contest):
    grader_models = ("judge",)

    def score_group(self, task, rollouts):
        question = [{"role": "user", "content": rollouts[0]["messages"][1]["content"]}]
        number = float(self.ask_model("judge", question).text.split()[-1])
        return [{"reward/success": number * n} for n in range(len(rollouts))]


class SandboxedJudgedContest(JudgedContest):
    isolation = "sandbox"


class Masks(Environment):
    """Each player has a tool of its own."""

    players = {"cat": "reward/success", "dog": "reward/success"}

    def tasks(self, split):
        return [Task("only")]

    def reset(self, task, seed):
        self.turns = 0
        return "Go."

    def step(self, action):
        self.turns += 1
        player, sound = [("cat", "purr"), ("dog", "bark")][self.turns % 2]
        tool = {"type": "function", "function": {"name": sound, "parameters": {"type": "object"}}}
        return Step("Go.", self.turns == 4, player=player, tools=[tool])

    def reward(self):
        return {}
