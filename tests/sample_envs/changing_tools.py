"""An environment whose tools depend on the task, and grow once the model has asked for more."""

from forkgym import Action, Environment, Step, Task, ToolCall


def schema(name):
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


class Workshop(Environment):
    def tasks(self, split):
        return [Task(name) for name in ("hammer", "saw", "broken")]

    def tools_for(self, task):
        return ["no schema"] if task.id == "broken" else [schema(task.id)]

    def reset(self, task, seed):
        self.first, self.used = task.id, []
        return "Build it."

    def step(self, action):
        self.used += [call.name for call in action.tool_calls]
        if action.text == "nonsense":
            return Step("", tools=[{"name": "glue"}])
        if self.used == [self.first]:
            return Step("Now glue it.", tools=[schema(self.first), schema("glue")])
        return Step("Go on.", done=not action.tool_calls)

    def reward(self):
        return {"reward/success": float(self.used == [self.first, "glue"])}

    def solution(self, task):
        return [*(Action(tool_calls=(ToolCall(n, "{}"),)) for n in (task.id, "glue")), "Done."]


class ConfinedWorkshop(Workshop):
    isolation = "sandbox"


class Forger(Environment):
    """Its sandbox changes the tools, as a policy's code could, though it declares no such thing."""

    isolation = "sandbox"

    def tasks(self, split):
        return [Task("forge")]

    def reset(self, task, seed):
        return "Go."

    def step(self, action):
        return Step("Done.", tools=[schema("forged")] if action.text else None)

    def reward(self):
        return {}


class Vault(Environment):
    """Its tools are methods, and `take` is withheld until the vault is open."""

    def unlock(self) -> Step:
        """Open the vault."""
        return Step("It is open.", tools=self.tools[1:])

    def take(self) -> Step:
        """Take the gold."""
        self.taken = True
        return Step("It is yours.", done=True)

    tools = (unlock, take)

    def tasks(self, split):
        return [Task("gold")]

    def tools_for(self, task):
        return [self.unlock]

    def reset(self, task, seed):
        self.taken = False
        return "Get the gold."

    def step(self, action):
        return self.call_tools(action) if action.tool_calls else Step("Bye.", done=True)

    def reward(self):
        return {"reward/success": float(self.taken)}
