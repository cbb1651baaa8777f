"""The environment under check, and episodes of it that note what happens."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import re
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from forkgym.checking.actions import ordinary_actions
from forkgym.environment import Action, Message, Task
from forkgym.hosting import checks
from forkgym.hosting.host import EnvironmentFailure, HostingSettings, World
from forkgym.hosting.sandboxed import SandboxedWorld
from forkgym.hosting.served import ServedEnvironment

T = TypeVar("T")
LIBRARY = str(Path(__file__).parents[1]) + "/"
PATIENCE = 60.0  # Seconds. The service's own default is an hour, which nobody would watch.


class Broken(Exception):
    """What a check has found."""


class NotApplicable(Exception):
    """Why a check has nothing to try."""


@dataclass
class Subject:
    env: ServedEnvironment
    split: str
    tasks: list[Task]
    settings: HostingSettings
    solutions: dict[str, list[Action]] = field(default_factory=dict)

    def scripts(self, task: Task) -> list[list[Action]]:
        """Ways to play `task`: its solution, if it has one, and moves that any model might try."""
        return [s for s in (self.solutions.get(task.id), ordinary_actions(self.env.tools)) if s]

    def success(self, rewards: dict[str, float]) -> float:
        return rewards["reward/success"] if "reward/success" in rewards else self.env.total(rewards)

    @contextlib.asynccontextmanager
    async def episode(self, task: Task, seed: int = 0) -> AsyncIterator[Play]:
        try:
            world, opening = await self.env.host.open(self.split, task, seed)
        except EnvironmentFailure as error:
            raise Broken(f"The reset of task {task.id!r} failed: {located(error)}") from None
        async with contextlib.aclosing(Play(self, world, [opening])) as play:
            yield play

    async def played(self, task: Task, actions: Sequence[Action], seed: int = 0) -> Play:
        """An episode that has played `actions` alone, and is scored and closed."""
        async with self.episode(task, seed) as play:
            await play.finish(actions)
        return play


@dataclass
class Play:
    """One episode. Errors are noted, so that only the check that they concern reports them."""

    subject: Subject
    world: World
    seen: list[list[Message]]
    ended: bool = False
    rewards: dict[str, float] | None = None
    step_error: str = ""
    reward_error: str = ""
    close_error: str = ""
    _closed: bool = False

    async def step(self, *actions: Action) -> None:
        for action in actions:
            if self.ended:
                return
            try:
                step = await self._in_time("step", self.world.step(action))
            except EnvironmentFailure as error:
                self.step_error, self.ended = located(error), True
                return
            assert isinstance(step.observation, list)
            self.seen.append(step.observation)
            self.ended = step.done or step.truncated
            if isinstance(self.world, SandboxedWorld) and step.info.get("lost") == "error":
                self.step_error, self.ended = step.observation[0]["content"], True

    async def score(self) -> None:
        self.rewards, defaults = None, self.subject.env.reward_defaults
        if self.step_error:
            return
        try:
            given = await self._in_time("reward", self.world.score())
            self.rewards = checks.complete(given, defaults)
        except EnvironmentFailure as error:
            if error.kind == "ungradable":
                self.rewards = dict(defaults)
            else:
                self.reward_error = located(error)

    async def finish(self, actions: Sequence[Action]) -> None:
        await self.step(*actions)
        await self.score()

    @contextlib.asynccontextmanager
    async def fork(self) -> AsyncIterator[Play]:
        twin = Play(self.subject, await self.world.fork(), list(self.seen))
        async with contextlib.aclosing(twin):
            yield twin

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                await self._in_time("close", self.world.close())
            except EnvironmentFailure as error:
                self.close_error = located(error)

    def story(self) -> dict[str, Any]:
        """All that two plays of the same episode must have in common."""
        names = ["the first observation", *(f"turn {n}" for n in range(1, len(self.seen)))]
        ending = "failed" if self.step_error else "ended" if self.ended else "goes on"
        return dict(zip(names, self.seen, strict=True)) | {
            "its end": f"{ending} after {len(self.seen) - 1} turns",
            "its rewards": self.rewards,
        }

    async def _in_time(self, name: str, call: Awaitable[T]) -> T:
        if isinstance(self.world, SandboxedWorld):  # It has deadlines of its own.
            return await call
        settings = self.subject.settings
        patience = settings.env_timeout if "env_timeout" in settings.model_fields_set else PATIENCE
        try:
            return await asyncio.wait_for(call, patience)
        except TimeoutError:
            raise EnvironmentFailure(
                f"{name}() did not return within {patience:g} s. "
                "Give --env-timeout if it needs longer."
            ) from None


def unsealed(task: Task) -> Task:
    """A task from the fork server with its data opened, if we have the packages for that."""
    with contextlib.suppress(Exception):
        return Task(task.id, *pickle.loads(pickle.dumps((task.data, task.private))))
    return task


def located(error: EnvironmentFailure) -> str:
    """The error, and the last line of the environment's own code that led to it."""
    frames = re.findall(r'File "(.+)", line (\d+)', error.trace)
    own = [f for f in frames if not f[0].startswith((LIBRARY, "<"))]
    own = [f for f in own if "/lib/python" not in f[0]] or own
    return f"{error!s:.400}" + (f" ({own[-1][0]}, line {own[-1][1]})" if own else "")
