"""A sound environment, and subclasses that each have one fault."""

import json
import os
import random
import socket
import subprocess
import tempfile
import threading
import time

from forkgym import Action, Environment, Step, Task, ToolCall, ToolError

KEPT = []
SHARED = {}


def share(whole: int, among: int) -> int:
    """Divide."""
    if not among:
        raise ToolError("Among nobody?")
    return whole // among


class Sound(Environment):
    """Say some words, and then the password."""

    tools = (share,)

    def tasks(self, split):
        return [Task(f"t{n}", {"turns": n}, {"password": f"sesame{n}"}) for n in (1, 2, 3)]

    def reset(self, task, seed):
        self.task, self.said, self.random = task, [], random.Random(seed)
        return f"Say {task.data['turns']} words, and then the password."

    def step(self, action):
        if action.tool_calls:
            return self.call_tools(action)
        count = self.hear(action.text)
        return Step(f"{count} {self.roll()}", done=action.text == self.task.private["password"])

    def hear(self, text):
        self.said.append(text)
        return len(self.said)

    def roll(self):
        return self.random.random()

    def reward(self):
        return {"reward/success": float(self.task.private["password"] in self.said)}

    def solution(self, task):
        call = Action(tool_calls=(ToolCall("share", '{"whole": 4, "among": 2}'),))
        return [call, *["word"] * task.data["turns"], task.private["password"]]


class NoTasks(Sound):
    def tasks(self, split):
        return []


class ResetReturnsNothing(Sound):
    def reset(self, task, seed):
        super().reset(task, seed)


class StepReturnsTuple(Sound):
    def step(self, action):
        return "observation", 0.0, False, False, {}


class Undeclared(Sound):
    def reward(self):
        return super().reward() | {"reward/length": 0.0}


class NotFinite(Sound):
    reward_defaults = {"reward/success": 0.0, "reward/mean": 0.0}

    def reward(self):
        return super().reward() | {"reward/mean": 1.0 if self.said else float("nan")}


class WrongSolution(Sound):
    def solution(self, task):
        return super().solution(task)[: -1 if task.id == "t3" else None]


class SolutionRaises(Sound):
    def solution(self, task):
        return task.data["solution"]


class SolvedByNothing(Sound):
    def reward(self):
        return {"reward/success": float("".join(self.said[-1:]) in self.task.private["password"])}


class Shuffled(Sound):
    def tasks(self, split):
        return [
            Task(t.id, t.data | {"salt": random.random()}, t.private) for t in super().tasks("")
        ]


class DrawnAtImport(Sound):
    salt = random.random()

    def tasks(self, split):
        return [Task(t.id, t.data | {"salt": self.salt}, t.private) for t in super().tasks("")]


class Unseeded(Sound):
    def roll(self):
        return os.urandom(8).hex()


class RewardDraws(Sound):
    def reward(self):
        self.roll()
        return super().reward()


class GlobalRandom(Sound):
    def reset(self, task, seed):
        random.seed(seed)
        return super().reset(task, seed)

    def roll(self):
        return random.random()


class GlobalTask(Sound):
    def reset(self, task, seed):
        SHARED["task"] = task
        return super().reset(task, seed)

    def reward(self):
        return {"reward/success": float(SHARED["task"].private["password"] in self.said)}


class Closure(Sound):
    def reset(self, task, seed):
        generator = random.Random(seed)
        self.roll = lambda: generator.random()
        return super().reset(task, seed)


class InFile(Sound):
    def reset(self, task, seed):
        descriptor, self.path = tempfile.mkstemp()
        os.close(descriptor)
        return super().reset(task, seed)

    def hear(self, text):
        super().hear(text)
        with open(self.path, "a") as file:
            file.write(".")
        return os.path.getsize(self.path)

    def close(self):
        os.remove(self.path)


class FirstWord(Sound):
    def hear(self, text):
        return super().hear(text.split()[0])


class Recursive(Sound):
    def hear(self, text):
        try:
            json.loads(text)
        except ValueError:
            return super().hear(text)
        return 0


class Stalls(Sound):
    def hear(self, text):
        time.sleep(999 if text.startswith("[[") else 0)
        return super().hear(text)


class Formats(Sound):
    def reward(self):
        for text in self.said:
            text.format()
        return super().reward()


class DividesByZero(Sound):
    def share(self, whole: int, among: int) -> int:
        return whole // among

    tools = (share,)


class ReadsNumbers(Sound):
    def hear(self, text):
        return super().hear(str(int(text)) if text.isdecimal() else text)


class TellsAtOnce(Sound):
    def reset(self, task, seed):
        return f"{super().reset(task, seed)} {task.private}"


class TellsShortAnswer(Sound):
    def tasks(self, split):
        return [Task(f"t{n}", {"turns": 1}, {"password": f"z{n}"}) for n in (1, 2, 3)]

    def roll(self):
        return f"is not {self.task.private['password']}"


class Leaky(Sound):
    def reset(self, task, seed):
        KEPT.append(self.leak())
        return super().reset(task, seed)

    def leak(self):
        return bytes(300_000)


class LeaksThread(Leaky):
    def leak(self):
        threading.Thread(target=time.sleep, args=(999,)).start()


class LeaksSocket(Leaky):
    def leak(self):
        return socket.socket(socket.AF_UNIX)


class LeaksFolder(Leaky):
    def leak(self):
        tempfile.mkdtemp()  # Keeping its path would be a second fault, since forks would share it.


class LeaksProcess(Leaky):
    def leak(self):
        return subprocess.Popen(["sleep", "999"]).pid


class CloseRaises(Sound):
    def close(self):
        self.connection.close()


# These have no fault.


class Replayed(InFile):
    branching = "replay"


class ListsChoices(Sound):
    def reset(self, task, seed):
        return f"{super().reset(task, seed)} It is sesame1, sesame2 or sesame3."


class TellsAtTheEnd(Sound):
    def step(self, action):
        self.hear(action.text)
        return Step(f"It was {self.task.private['password']}.", done=True)

    def solution(self, task):
        return [task.private["password"]]


class Plan:
    def __init__(self):
        self.words = ["a" * int("9"), "aaaaaaaaa"]


class HasNoEquality(Sound):
    def tasks(self, split):
        return [Task(t.id, t.data | {"plan": Plan()}, t.private) for t in super().tasks("")]


class KeepsTheLast(Sound):
    def reset(self, task, seed):
        SHARED["cache"] = bytes(3_000_000)
        return super().reset(task, seed)


# The same in a process, and in a sandbox.


class Sandboxed(Sound):
    isolation = "sandbox"

    def step(self, action):
        if action.tool_calls:
            return self.call_tools(action)
        return Step(f"{self.hear(action.text)} {self.roll()}")

    def evidence(self):
        return self.said

    def grade(self, task, evidence):
        return {"reward/success": float(task.private["password"] in evidence)}


class SandboxedUnseeded(Unseeded, Sandboxed):
    pass


class SandboxedDividesByZero(DividesByZero, Sandboxed):
    pass


class ForkedGlobalRandom(GlobalRandom):
    isolation = "process"


class ForkedInFile(InFile):
    isolation = "process"


class ForkedReplayed(Replayed):
    isolation = "process"


class ForkedTellsAtOnce(TellsAtOnce):
    isolation = "process"


class ForkedLeaksFolder(LeaksFolder):
    isolation = "process"


class Ranks(Sound):
    """Its success comes only from the comparison within a group."""

    reward_defaults = {"reward/success": 0.0, "reward/right": 0.0}

    def reward(self):
        return {"reward/right": super().reward()["reward/success"]}

    def score_group(self, task, rollouts):
        return [{"reward/success": 0.5 * each["rewards"]["reward/right"]} for each in rollouts]


class RanksBackwards(Ranks):
    def score_group(self, task, rollouts):
        return super().score_group(task, rollouts)[::-1]


class NeedsRivals(Ranks):
    def score_group(self, task, rollouts):
        return [{"reward/success": 1 / (len(rollouts) - 1)} for _ in rollouts]


class PassesToNobody(Sound):
    def step(self, action):
        return Step("Your turn.", player="nobody")


class RandomTurnRewards(Sound):
    def step(self, action):
        step = super().step(action)
        return Step(step.observation, step.done, reward=time.time())
