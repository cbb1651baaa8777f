"""Wraps the environment that is being checked, and plays episodes that record what happens."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from forkgym.backend import backend_of
from forkgym.checking.error_advice import CORRECT_IT, Failure
from forkgym.checking.network_call_detection import ConnectionLog
from forkgym.checking.sample_actions import ordinary_actions
from forkgym.checking.shared_file_writes import InheritedFiles
from forkgym.data.bad_rows import BadRow
from forkgym.data.task_loading import Tasks
from forkgym.environment import Action, Message, Rewards, Step, Task, overrides
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.forkserver.pickled_tasks import unsealed
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure, References, Scores
from forkgym.runtimes.recovery import UNDONE
from forkgym.runtimes.settings import RuntimeSettings

T = TypeVar("T")
# This is in seconds. The service's default of an hour is too long to wait for a check.
PATIENCE = 60.0


class Broken(Exception):
    """Reports the fault that a check found, with advice that fits its cause."""

    def __init__(self, finding: str, fix: str) -> None:
        super().__init__(finding)
        self.fix, self.only_warns = fix, False


class NotApplicable(Exception):
    """Explains why a check has nothing to try."""


@dataclass
class EnvironmentUnderTest:
    """Holds the started environment, its sample tasks and what the checks have learned."""

    env: ServedEnvironment
    split: str
    listed: Mapping[str, Task]
    tasks: list[Task]
    """The few of `listed` that the checks try."""
    settings: RuntimeSettings
    connections: ConnectionLog
    said_to_call_model: bool = False

    # These fields record what the checks have learned so far.
    references: dict[str, References] = field(default_factory=dict)
    inherited: InheritedFiles = field(default_factory=InheritedFiles)
    solved: set[str] = field(default_factory=set)
    """The ids of the tasks whose solution has scored 1 with seed 0."""
    connects_in_reset: bool = False
    varies: bool = False
    episodes_are_independent: bool = False

    @property
    def from_data(self) -> bool:
        return isinstance(self.listed, Tasks)

    @property
    def left_out(self) -> list[BadRow]:
        return self.listed.left_out if isinstance(self.listed, Tasks) else []

    @cached_property
    def places(self) -> Mapping[str, tuple[str, str]]:
        """Return the file and the place in it of each task from --data."""
        return self.listed.places() if isinstance(self.listed, Tasks) else {}

    @property
    def runs_in_containers(self) -> bool:
        """Return whether each task has files and tests of its own, and so its own faults."""
        return self.env.cls.isolation == "container"

    @property
    def has_backend(self) -> bool:
        return backend_of(self.env.cls) is not None

    @property
    def grades_apart(self) -> bool:
        return overrides(self.env.cls, "grade") or self.has_backend

    @property
    def may_vary(self) -> bool:
        return self.varies or self.calls_model()

    def calls_model(self, *, in_reset: bool = False) -> bool:
        """Return whether episodes, or their resets, ask a model or another server.

        A sandbox cannot connect to a server, but it can run a model that its environment loaded.
        """
        if self.env.models.names:
            return not in_reset  # Resets with one seed share the model's replies.
        if self.env.sandboxed:
            return self.said_to_call_model
        connects = self.connects_in_reset if in_reset else bool(self.connections.addresses())
        return connects or self.said_to_call_model

    async def references_of(self, tasks: Sequence[Task]) -> dict[str, References]:
        """Return each task's references by id. If one kills the process, bisection finds it."""
        try:
            found = await self.env.runtime.task_source.references(tasks)
        except EnvironmentFailure as error:
            if not (half := len(tasks) // 2):
                return {task.id: References(errors={"solution": error}) for task in tasks}
            return await self.references_of(tasks[:half]) | await self.references_of(tasks[half:])
        return {task.id: each for task, each in zip(tasks, found, strict=True)}

    def solution(self, task: Task) -> list[Action]:
        return self.references[task.id].solution

    def private_keys(self, task: Task) -> tuple[str, ...]:
        private = unsealed(task).private
        return tuple(private) if isinstance(private, Mapping) else ()

    def broken(self, what: str, failure: Failure, otherwise: str = CORRECT_IT) -> Broken:
        """Build the finding for `failure`.

        `otherwise` advises on errors in the environment's logic.
        """
        fix = failure.advice(sandboxed=self.env.sandboxed, otherwise=otherwise)
        return Broken(f"{what}: {failure}", fix)

    def scripts(self, task: Task) -> list[list[Action]]:
        """Return action lists for `task`: its solution, if any, and moves that any
        model might try.
        """
        moves = ordinary_actions(self.env.first_tools(task))
        return [script for script in (self.solution(task), moves) if script]

    async def in_time(self, name: str, call: Awaitable[T]) -> T:
        """Await a call of the environment's method `name`, for no longer than a check waits."""
        settings = self.settings
        # A reset may build an image, and a container's commands have time limits of their own.
        waits_long = "env_timeout" in settings.model_fields_set or self.runs_in_containers
        patience = settings.env_timeout if waits_long else PATIENCE
        try:
            return await asyncio.wait_for(call, patience)
        except TimeoutError:
            raise EnvironmentFailure(f"{name}() did not return within {patience:g} s.") from None

    def success(self, rewards: Rewards) -> float:
        return rewards["reward/success"] if "reward/success" in rewards else self.env.total(rewards)

    @contextlib.asynccontextmanager
    async def episode(self, task: Task, seed: int = 0) -> AsyncIterator[CheckedEpisode]:
        try:
            instance, opening = await self.env.open(self.split, task, seed)
        except EnvironmentFailure as error:
            failure = Failure.of("reset", error, self.private_keys(task))
            raise self.broken(f"The reset of task {task.id!r} failed", failure) from None
        async with contextlib.aclosing(CheckedEpisode(self, task, instance, [opening])) as play:
            yield play

    async def played(self, task: Task, actions: Sequence[Action], seed: int = 0) -> CheckedEpisode:
        """Play `actions` with no other episode running, and return the scored, closed episode."""
        async with self.episode(task, seed) as play:
            await play.finish(actions)
        return play


@dataclass
class CheckedEpisode:
    """Plays one episode, and records errors so that only the check they concern reports them."""

    subject: EnvironmentUnderTest
    task: Task
    instance: EnvInstance
    seen: list[list[Message]]
    ended: bool = False
    rewards: dict[str, float] | None = None
    step_error: Failure | None = None
    reward_error: Failure | None = None
    close_error: Failure | None = None
    lost_step: Failure | None = None
    """The first step that a sandbox undid because it met a limit. The episode went on."""
    ungraded: Failure | None = None
    """Why the last scoring gave the default rewards."""
    incidents: Counter[str] = field(default_factory=Counter)
    """The limits that the policy's code met during the last scoring."""
    credit: dict[int, tuple[float | None, str | None]] = field(default_factory=dict)
    """The `reward` and `player` of each turn whose step gave one."""
    _closed: bool = False

    @property
    def failure(self) -> Failure | None:
        return self.step_error or self.reward_error

    @property
    def success(self) -> float:
        """Return the score of an episode that has been scored without a failure."""
        assert self.rewards is not None
        return self.subject.success(self.rewards)

    async def step(self, *actions: Action) -> None:
        for action in actions:
            if self.ended:
                return
            try:
                step = await self._with_timeout("step", self.instance.step(action))
                return_value_checks.check_player(step, self.subject.env.players)
            except EnvironmentFailure as error:
                self.step_error, self.ended = self._failure("step", error), True
                return
            assert isinstance(step.observation, list)
            self.seen.append(step.observation)
            if step.reward is not None or step.player:
                self.credit[len(self.seen) - 1] = step.reward, step.player
            self.ended = step.done or step.truncated
            if self.subject.env.sandboxed:
                self._note_undone_step(step)

    async def score(self) -> None:
        self.rewards, self.ungraded, defaults = None, None, self.subject.env.reward_defaults
        if self.step_error:
            return
        try:
            given = await self._with_timeout("reward", self.instance.score())
            self.rewards = return_value_checks.complete(given, defaults)
            self.incidents = given.incidents if isinstance(given, Scores) else Counter()
        except EnvironmentFailure as error:
            failure = self._failure("grade" if self.subject.grades_apart else "reward", error)
            if error.kind == "ungradable":
                self.rewards, self.ungraded = dict(defaults), failure
            else:
                self.reward_error = failure

    async def finish(self, actions: Sequence[Action]) -> None:
        await self.step(*actions)
        await self.score()

    @contextlib.asynccontextmanager
    async def fork(self) -> AsyncIterator[CheckedEpisode]:
        twin = CheckedEpisode(self.subject, self.task, await self.instance.fork(), list(self.seen))
        twin.credit = dict(self.credit)
        async with contextlib.aclosing(twin):
            yield twin

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                await self._with_timeout("close", self.instance.close())
            except EnvironmentFailure as error:
                self.close_error = self._failure("close", error)

    def story(self) -> dict[str, Any]:
        """Return everything that two plays of the same episode must have in common."""
        names = ["the first observation", *(f"turn {n}" for n in range(1, len(self.seen)))]
        ending = "failed" if self.step_error else "ended" if self.ended else "goes on"
        return dict(zip(names, self.seen, strict=True)) | {
            "its end": f"{ending} after {len(self.seen) - 1} turns",
            "its rewards": self.rewards,
            "the reward and the next player of each turn": self.credit,
        }

    def _failure(self, method: str, error: EnvironmentFailure) -> Failure:
        return Failure.of(method, error, self.subject.private_keys(self.task))

    def _note_undone_step(self, step: Step) -> None:
        """Record a step that raised or met a limit, which a sandbox reports as an observation."""
        assert isinstance(step.observation, list)
        cause, text = step.info.get("lost"), str(step.observation[0]["content"])
        text = text.removeprefix("Execution broke the environment: ").removesuffix(f" {UNDONE}")
        if cause == "error":
            self.step_error, self.ended = self._failure("step", EnvironmentFailure(text)), True
        elif cause in ("timeout", "crash", "memory"):
            self.lost_step = self.lost_step or Failure("step", text, kind=cause)

    async def _with_timeout(self, name: str, call: Awaitable[T]) -> T:
        if self.subject.env.sandboxed:  # A sandbox enforces its deadlines itself.
            return await call
        return await self.subject.in_time(name, call)
