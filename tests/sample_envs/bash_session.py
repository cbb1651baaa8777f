"""Environments whose every action is a command for a container's bash."""

import contextlib
import functools

from forkgym import Container, ContainerImage, ContainerLimits, Environment, Step, Task

PROGRAMS = ("cat", "date", "head", "ls", "mkdir", "rm", "seq", "sleep", "touch")
LIMITS = ContainerLimits(seconds=600)
# It returns once the job has become `sleep`, so that no test depends on when that happens.
SERVE = "sleep 600 & until [[ $(</proc/$!/comm) = sleep ]]; do :; done"


@functools.cache
def image_in(folder):
    return ContainerImage.from_host(PROGRAMS, folder)


class Bash(Environment):
    """The reward is 1 if /done exists and a `sleep` runs, which stands for a task's server."""

    isolation = "container"

    def tasks(self, split):
        return [Task("only")]

    def install(self):
        image_in(self.cache_dir)

    async def reset(self, task, seed):
        self.container = await Container.start(image_in(self.cache_dir), limits=LIMITS)
        return "Run commands."

    async def step(self, action):
        if action.text == "finish":
            return Step("Goodbye.", done=True)
        return Step((await self.container.run(action.text)).output)

    async def reward(self):
        serves = any(each.startswith("sleep") for each in await self.container.processes())
        return {"reward/success": float(serves and "/done" in await self.container.changes())}


class Restarting(Bash):
    async def restart_processes(self, lost):
        if lost != ["sleep 600"]:
            return False
        await self.container.run(SERVE)
        return True


class Replayed(Bash):
    branching = "replay"


class Swallowing(Bash):
    """It hides every error, which must not turn a lost container into a zero."""

    async def step(self, action):
        with contextlib.suppress(Exception):
            await super().step(action)
        return Step("Goodbye.", done=True)

    async def reward(self):
        return {"reward/success": 0.0}


class WithClosure(Bash):
    async def reset(self, task, seed):
        opening = await super().reset(task, seed)
        self.run = lambda command: self.container.run(command)
        return opening

    async def step(self, action):
        return Step((await self.run(action.text)).output)
