"""An environment with a backend. An action is Python, in which `call` is `call_backend`."""

import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkgym import Backend, Environment, Refused, Step, Task, ToolError, Ungradable


def burn(seconds):
    began = time.process_time()
    while time.process_time() - began < seconds:
        pass


class Books(Backend):
    """Keeps the entered world's notes in `self.loaded`, as a backend with a database would."""

    functions = (
        *("note", "notes", "keep", "echo", "stats", "finish", "misbehave", "spend", "drop"),
        *("draws", "scribble"),
    )
    hidden_packages = ("pluggy",)

    def warm(self, zygote):
        self.warm_secret, self.enters = f"warm-{len(zygote)}-secret", 0
        self.kept_uncharged = self.uncharged  # AppWorld hands the method to its databases here.

    def reset(self, task, seed):
        self.world["count"] = 0
        self.world["draws"] = [random.random(), random.Random(seed).random()]
        task.private["was_reset"] = True

    def enter(self):
        self.enters += 1
        self.loaded = [self.world[f"note/{n}"] for n in range(self.world["count"])]
        burn(self.world.get("enter_seconds", 0))

    def note(self, text: str, refuse: bool = False):
        self.loaded.append(text)
        self.world[f"note/{self.world['count']}"] = text
        self.world["count"] += 1
        if refuse:
            raise Refused("No.")
        return len(self.loaded)

    def notes(self):
        return [self.task.id, *self.loaded]

    def keep(self, key: str, value: Any, times: int = 1):
        self.world[key] = value if times == 1 else value * times

    def drop(self, key: str):
        self.world.pop(key, None)
        return list(self.world)

    def draws(self):
        return self.world["draws"]

    def scribble(self):
        """Change the task, and return what any other episode has left in it."""
        left, self.task.private["scribble"] = sorted(self.task.private), True
        return left

    def echo(self, data: bytes):
        return data

    def stats(self):
        return {"pid": os.getpid(), "zygote": os.getppid(), "enters": self.enters}

    async def finish(self):
        self.world["finished"] = True

    def spend(self, seconds: float, free: bool = False):
        if free:
            with self.kept_uncharged():
                return burn(seconds)
        return burn(seconds)

    def misbehave(self, how: str, path: str = ""):
        if how == "die once" and not Path(path).exists():
            Path(path).touch()
            how = "die"
        if how == "bug later" and not Path(path).exists():
            return None
        if how == "wait":
            Path(f"{path}.waiting").touch()
            while not Path(path).exists():
                time.sleep(0.01)
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "mistake":
            raise ToolError("Try again.")
        if how == "memory":
            return len(bytes(1 << 40))
        if how == "huge reply":
            return bytes(33 << 20)
        return 1 / 0 if how.startswith("bug") else None

    def done(self):
        return "finished" in self.world

    def grade(self):
        self.world["count"] = 0  # This must be dropped.
        if "ungradable" in self.loaded:
            raise Ungradable("It makes no sense.")
        if "endless" in self.loaded:
            burn(999)
        if "bug" in self.loaded:
            raise KeyError("bug")
        return {"reward/success": float(self.loaded == [self.task.private["wanted"]])}


class Ledger(Environment):
    isolation = "sandbox"
    backend = Books

    def tasks(self, split):
        return [Task(name, private={"wanted": f"gold-{name}-" + "91b7"}) for name in "ab"]

    def reset(self, task, seed):
        self.names = {"call": self.call_backend, "self": self, "os": os, "Step": Step}
        return str(self.call_backend("notes"))

    def step(self, action):
        *statements, last = action.text.split("\n")
        try:
            exec("\n".join(statements), self.names)
            return Step(repr(eval(last, self.names)))
        except MemoryError:
            raise
        except Exception as error:
            return Step(f"{type(error).__name__}: {error}")

    def solution(self, task):
        refused = "call('note', 'no', refuse=True)"
        return [refused, f"call('note', {task.private['wanted']!r}), call('finish')"]


class Replayed(Ledger):
    def replayable(self, action, step):
        return True


class ForgetfulBooks(Books):
    def enter(self):
        self.loaded = vars(self).get("loaded", [])


class Forgetful(Ledger):
    backend = ForgetfulBooks


class BuggyBooks(Books):
    def finish(self):
        return self.task.private["missing"]


class Buggy(Ledger):
    backend = BuggyBooks


class Adjusted(Ledger):
    @dataclass
    class Options:
        bonus: float = 0.25

    def grade(self, task, evidence):
        return {"reward/success": evidence["reward/success"] + self.options.bonus}
