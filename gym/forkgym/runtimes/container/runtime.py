"""Runs episodes whose environment object is in the service, and whose commands are in containers.

An episode is forked by a deep copy in which each container is replaced with its fork. A fork has
no background processes, and a branch without its server would earn a zero that it did not deserve.
So if any are lost, the environment's `restart_processes` must bring them back, or else the episode
is replayed. If the replay diverges, the fork is refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, TypeVar

from forkgym.environment import Action, Environment, Message, Step, Task, overrides
from forkgym.errors import BadRequest
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.close_episode_once import Closer
from forkgym.runtimes.container.container import Container
from forkgym.runtimes.container.episode_scope import EpisodeScope, current_scope
from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.container.launcher_process import keep_containers_in
from forkgym.runtimes.container.replay_background_pacing import Pacing
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.env_adapter.plain_results import plain_step
from forkgym.runtimes.forking.copy_or_replay import rewards_as_text
from forkgym.runtimes.forking.replay import ADVICE, Diverged, ReplayLog, compare, outcome_of
from forkgym.runtimes.forking.shared_file_guard import list_some
from forkgym.runtimes.inprocess.runtime import InProcessInstance, InProcessRuntime
from forkgym.runtimes.protocol import CountedStep, EnvInstance, EnvironmentFailure, Scores
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits.fair_timeout import StepTimedOut, step_budget

T = TypeVar("T")


class ContainerInstance(InProcessInstance):
    """Implements `EnvInstance` for an environment object and the containers that it has started."""

    _log: ReplayLog

    def __init__(self, runtime: InProcessRuntime, task: Task, seed: int) -> None:
        self._scope, self._seed = EpisodeScope(), seed
        self._pacing = Pacing(self._scope.containers)
        with self._in_scope():  # The executor runs async methods in a copy of this context.
            super().__init__(runtime, task)

    async def open(self) -> list[Message]:
        async with self._closed_on_error():
            opening = await self._checked(self.reset(self._seed))
        self._log = ReplayLog(opening, self._runtime.rules.volatile)
        return opening

    async def step(self, action: Action) -> Step:
        before = await self._pacing.settled_moment()
        step = await super().step(action)
        self._pacing.record_step(before)
        self._log.record(action, outcome_of(step))
        return CountedStep(**vars(step), incidents=self._take_incidents())

    async def _step(self, action: Action) -> Step:
        """Charge the step for its commands alone. A step that times out is scored as it is."""
        budget = self._scope.budget = step_budget.get()
        try:
            call = self._executor.call(self._environment.step, action, then=plain_step)
            result = await self._checked(call)
        except EnvironmentFailure:
            # An environment need not expect that the commands of a timed-out step do nothing.
            if self._scope.failure or not budget or budget.used < budget.limit:
                raise
        finally:
            self._scope.budget = None
        if budget and budget.used >= budget.limit:
            self._scope.incidents.clear()
            raise StepTimedOut(f"The action used more than step_timeout ({budget.limit:g} s).")
        return return_value_checks.step_from(result, action)

    async def score(self) -> dict[str, float]:
        await self._pacing.settled_moment()
        return Scores(await self._checked(super().score()), self._take_incidents())

    async def fork(self) -> ContainerInstance:
        obstacle = 'the environment sets branching = "replay"'
        await self._pacing.settled_moment()  # A short job may end, and then nothing is lost.
        if not self._runtime.rules.always_replay:
            twin = ContainerInstance(self._runtime, self._task, self._seed)
            twin._log = self._log.copy()
            twin._pacing.inherit(self._pacing)
            async with twin._closed_on_error():
                obstacle = await twin._checked(twin._become_copy_of(self))
            if not obstacle:
                return twin
            await self._runtime.closer.abandon(twin)
            self._runtime.rules.sharing.note_replay(obstacle)
        return await self._fork_by_replay(obstacle)

    async def run_close(self) -> None:
        try:
            await super().run_close()
        finally:
            await asyncio.gather(*(each.close() for each in self._scope.containers))

    def release(self) -> None:
        super().release()
        self._scope.is_closed = True
        for container in list(self._scope.containers):
            container._begin_closing()

    async def _become_copy_of(self, parent: ContainerInstance) -> str:
        """Copy the parent's object and containers. Return what prevents that, if anything does."""
        originals = list(parent._scope.containers)
        with self._in_scope():
            forks = [await container.fork() for container in originals]
        memo: dict[int, Any] = dict(zip(map(id, originals), forks, strict=True))
        try:
            self._environment = await self._executor.call(copy.deepcopy, parent._environment, memo)
        except EnvironmentFailure as error:
            return f"it cannot be copied ({error})"
        lost = [process for fork in forks for process in fork.lost_processes]
        if not lost or (
            overrides(type(self._environment), "restart_processes")
            and await self._executor.call(self._environment.restart_processes, lost) is True
        ):
            return ""
        return f"a copy would lose what it has running or open ({list_some(lost)})"

    async def _fork_by_replay(self, obstacle: str) -> ContainerInstance:
        twin = ContainerInstance(self._runtime, self._task, self._seed)
        opening = await twin.open()

        async def play(action: Action) -> object:
            turn = len(twin._pacing.moments)
            await twin._pacing.catch_up(self._pacing.moments[turn], f"before turn {turn + 1}")
            return outcome_of(await twin.step(action))

        async with twin._closed_on_error():
            try:
                await self._log.replay(opening, play)
                await twin._pacing.catch_up(await self._pacing.settled_moment(), "at its end")
                unread = await self._compare_background_work(twin)
                # State that no observation has shown yet may still show in the rewards.
                scores = await rewards_as_text(self), await rewards_as_text(twin)
                compare("at its rewards: the score", *scores)
            except Diverged as error:
                raise Diverged(
                    f"This episode is branched by replaying its actions, since {obstacle}, and the "
                    f"replay diverged {error} Define restart_processes if a fork can start them "
                    f"anew. {ADVICE}"
                ) from None
            if unread:
                raise Diverged(
                    f"This episode is branched by replaying its actions, since {obstacle}. The "
                    "replay cannot be checked, because background processes wrote files that "
                    f"cannot be compared: {list_some(unread)}. Define restart_processes if a fork "
                    "can start them anew."
                )
        return twin

    async def _compare_background_work(self, twin: ContainerInstance) -> list[str]:
        """Raise `Diverged` if jobs' files differ. Describe those that cannot be compared.

        A job that follows the clock has had less time in the replay, and no step may show it.
        """
        patterns = self._runtime.rules.volatile.patterns
        unread: list[str] = []
        for ours, theirs in zip(self._scope.containers, twin._scope.containers, strict=False):
            found = await ours._background_mismatches(theirs, patterns)
            if paths := found.different:
                raise Diverged(
                    f"at its end: background processes left {list_some(paths)} different."
                )
            unread += [f"{path} ({reason})" for path, reason in found.unread.items()]
        return unread

    async def _checked(self, call: Awaitable[T]) -> T:
        """Return the call's result, unless a container has failed, which outranks all else."""
        try:
            return await call
        finally:
            if self._scope.failure:
                raise self._scope.failure

    def _take_incidents(self) -> Counter[str]:
        incidents, self._scope.incidents = self._scope.incidents, Counter()
        return incidents

    @contextlib.contextmanager
    def _in_scope(self) -> Iterator[None]:
        token = current_scope.set(self._scope)
        try:
            yield
        finally:
            current_scope.reset(token)

    @contextlib.asynccontextmanager
    async def _closed_on_error(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self._runtime.closer.abandon(self)
            raise


class ContainerRuntime(InProcessRuntime):
    """Implements `Runtime` for the isolation "container"."""

    needs_memory = True

    def __init__(self, env_spec: EnvSpec, sample: Environment, settings: RuntimeSettings) -> None:
        super().__init__(env_spec, sample, settings)
        if sample.requirements or env_spec.python:
            raise BadRequest(
                f'{env_spec.name}: isolation = "container" supports neither requirements nor '
                "python_executable. Put the packages into the image, or beside forkgym."
            )
        self.closer = Closer(env_spec.name, True, settings)
        keep_containers_in(settings.container_dir)

    async def start(self, split: str) -> None:
        # An empty container meets every refusal of the host, before any image is built.
        async with await Container.start(ContainerImage(())) as probe:
            await probe.execute(["/none"], collect=["/collected"])
        await super().start(split)

    async def open(self, split: str, task: Task, seed: int) -> tuple[EnvInstance, list[Message]]:
        instance = ContainerInstance(self, task, seed)
        return instance, await instance.open()
