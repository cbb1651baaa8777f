"""Environments whose action is Python code, which can ask a second model."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

from forkgym import Environment, ModelError, Step, Task, ToolError


def said(text):
    return [{"role": "user", "content": text}]


class Asks(Environment):
    second_models = ["user"]

    def tasks(self, split):
        return [Task("one"), Task("two")]

    def reset(self, task, seed):
        self.heard = []
        return self.ask("Hello.")

    def step(self, action):
        names = {"asyncio": asyncio, "os": os, "time": time, "said": said}
        eval(action.text or "0", names | {"self": self, "ask": self.ask})
        return Step(" | ".join(self.heard))

    def reward(self):
        return {"reward/success": len(self.heard) / 10}

    def ask(self, text, name="user", **request):
        self.heard.append(self.ask_model(name, said(text), **request).text)
        return self.heard[-1]

    def swallow(self, *arguments, **request):
        try:
            self.ask(*arguments, **request)
        except ModelError as error:
            self.heard.append(error.fault)
        except ToolError as error:
            self.heard.append(f"refused: {error}")
        except Exception:
            self.heard.append("swallowed")

    def in_threads(self, count):
        with ThreadPoolExecutor(count) as threads:
            asked = threads.map(lambda n: self.ask_model("user", said(f"t{n}")), range(count))
            self.heard += [reply.text for reply in asked]

    async def at_once(self, count):
        asked = (self.ask_model_async("user", said(f"a{n}")) for n in range(count))
        replies = await asyncio.gather(*asked, return_exceptions=True)
        self.heard += [getattr(reply, "text", "refused") for reply in replies]

    async def impatiently(self):
        hanging = asyncio.create_task(self.ask_model_async("user", said("hang")))
        await self.ask_model_async("user", said("once it hangs"))
        hanging.cancel()
        self.heard.append((await self.ask_model_async("user", said("once it has left"))).text)


class InProcess(Asks):
    isolation = "process"


class Sandboxed(Asks):
    isolation = "sandbox"

    def replayable(self, action, step):
        return True


class Replayed(Asks):
    branching = "replay"


class ReplayedInProcess(Replayed):
    isolation = "process"


class Contained(Asks):
    isolation = "container"


class ReplayedContained(Replayed):
    isolation = "container"


class Async(Asks):
    async def reset(self, task, seed):
        self.heard = [(await self.ask_model_async("user", said("Hello."))).text]
        return self.heard[0]

    async def step(self, action):
        if action.text.startswith("block"):
            self.swallow("Hello.")
        else:
            self.heard.append((await self.ask_model_async("user", said(action.text))).text)
        return Step(" | ".join(self.heard))


class Judged(Asks):
    def reward(self):
        return self.score_by("user", self.heard[-1])

    def score_by(self, name, text):
        try:
            number = int(self.ask_model(name, said(text)).text.split()[1])
        except Exception:
            number = 0
        return {"reward/success": number / 100}


class JudgedInProcess(Judged):
    isolation = "process"


class Graded(Judged):
    grader_models = ["judge"]

    def evidence(self):
        return self.heard[-1]

    def grade(self, task, evidence):
        return self.score_by("judge", evidence)


class GradedSandbox(Graded):
    isolation = "sandbox"
