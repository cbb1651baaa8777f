"""Add up three ledgers. The policy can read them itself, or have sub-agents read one each."""

import random

from forkgym import Action, Delegation, Environment, Rewards, Step, Subagent, Task


class Ledgers(Environment):
    subagent_worlds = ("shared",)

    def read(self, ledger: str) -> list[int] | str:
        """Return the amounts in one ledger."""
        return self.ledgers.get(ledger, "There is no such ledger.")

    def delegate(self, questions: list[str]) -> Delegation:
        """Give each question to a helper, who can read ledgers but knows nothing else."""
        return Delegation([Subagent(question, tools=["read"]) for question in questions])

    tools = (read, delegate)

    def tasks(self, split: str) -> list[Task]:
        return [Task("total")]

    def reset(self, task: Task, seed: int) -> str:
        draw = random.Random(seed)
        self.ledgers = {name: draw.choices(range(10), k=8) for name in ("rent", "food", "fuel")}
        self.answer = ""
        return "Add up the ledgers rent, food and fuel. Then reply with only the total."

    def step(self, action: Action) -> Step:
        if action.tool_calls:
            return self.call_tools(action)
        self.answer = action.text.strip()
        return Step("Thank you.", done=True)

    def reward(self) -> Rewards:
        return {"reward/success": float(self.answer == str(sum(map(sum, self.ledgers.values()))))}
