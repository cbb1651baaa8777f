"""Runs episodes inside the service's own process, and forks them by copy or by replay."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import math
from typing import Any

from forkgym.environment import Action, Environment, Message, Step, Task, overrides
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.close_episode_once import Closer
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.env_adapter.plain_results import (
    plain_rewards,
    plain_step,
)
from forkgym.runtimes.env_adapter.referenced_paths import Holdings, holdings_of
from forkgym.runtimes.forking.copy_or_replay import CopyOrReplayInstance, ForkRules, Uncopyable
from forkgym.runtimes.forking.shared_file_guard import SharingHistory
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.inprocess.environment_method_executor import EpisodeExecutor
from forkgym.runtimes.inprocess.service_connection import serving_calls
from forkgym.runtimes.inprocess.task_source import InProcessTaskSource
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure, Runtime
from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope
from forkgym.runtimes.service_calls.handler import Command
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits.fair_timeout import FairTimeout, step_budget
from forkgym.runtimes.time_limits.thread_usage import InProcessUsage

RESET_GRACE_SECONDS = 2.0
MIN_CLOSE_PATIENCE = 60.0


class InProcessInstance:
    """Implements `EnvInstance` for an environment object, which it forks by a deep copy."""

    _environment: Environment  # `reset` sets this, or the parent's `fork` does.

    def __init__(self, runtime: InProcessRuntime, task: Task) -> None:
        self._runtime, self._executor, self._task = runtime, EpisodeExecutor(runtime.timeout), task
        runtime.closer.track(self)

    async def reset(self, seed: int) -> list[Message]:
        def build() -> tuple[Environment, Task]:
            # The task is copied, so that an episode that changes its data affects no other.
            return self._runtime.env_spec.build(), copy.deepcopy(self._task)

        # This takes one trip to the thread, since each trip costs more than a small reset.
        def reset() -> Any:
            self._environment, task = build()
            return self._environment.reset(task, seed)

        # An async reset is left to finish, since close() may know nothing of a half-made state.
        if not (call_scope.get() or inspect.iscoroutinefunction(self._runtime.environment.reset)):
            return return_value_checks.opening(await self._executor.call(reset, cancel=False))
        self._environment, task = await self._executor.call(build)
        method = self._environment.reset
        async with _calls("reset", self._environment):
            observation = await self._executor.call(method, task, seed, cancel=False)
        return return_value_checks.opening(observation)

    async def step(self, action: Action) -> Step:
        if scope := call_scope.get():
            async with serving_calls(scope, "step", self._environment):
                return await self._step(action)
        return await self._step(action)

    async def _step(self, action: Action) -> Step:
        if budget := step_budget.get():
            usage = InProcessUsage(self._executor)
            async with FairTimeout(usage, math.inf, budget):
                step = usage.observed(self._environment.step)
                result = await self._executor.call(step, action, then=plain_step)
        else:
            result = await self._executor.call(self._environment.step, action, then=plain_step)
        return return_value_checks.step_from(result, action)

    async def score(self) -> dict[str, float]:
        call = self._executor.call
        if not self._runtime.has_grader:
            async with _calls("reward", self._environment):
                return dict(await call(self._environment.reward, then=plain_rewards))
        evidence = await call(self._environment.evidence, then=_through_json)
        grader = await call(self._runtime.env_spec.build)
        task = await call(copy.deepcopy, self._task)
        async with _calls("grade", grader):
            return dict(await call(grader.grade, task, evidence, then=plain_rewards))

    async def holdings(self, began_ns: int) -> Holdings:
        async def on_loop() -> Holdings:  # An SQLite connection answers only on its own thread.
            return holdings_of(self._environment, began_ns)

        held: Holdings = await (
            self._executor.call(on_loop)
            if inspect.iscoroutinefunction(self._environment.reset)
            else self._executor.call(holdings_of, self._environment, began_ns)
        )
        return held

    async def fork(self) -> InProcessInstance:
        twin = InProcessInstance(self._runtime, self._task)

        def deepcopy() -> None:
            twin._environment = copy.deepcopy(self._environment)

        # The copy is made on the twin's thread, while this instance's executor is held.
        async def fork() -> None:
            try:
                await twin._executor.call(deepcopy)
            finally:
                await twin.idle()

        try:
            await self._executor.call(fork, cancel=False)
        except BaseException as error:
            await self._runtime.closer.abandon(twin)
            if not isinstance(error, EnvironmentFailure):
                raise
            self._runtime.rules.sharing.note_replay(f"it cannot be copied ({error})")
            raise Uncopyable from None
        return twin

    def digest(self) -> str:
        return ""

    async def close(self) -> None:
        await self._runtime.closer.close(self)

    # The methods below implement `Closable`.

    @property
    def running(self) -> str:
        return self._executor.running

    def grace_periods(self) -> tuple[float, float]:
        return RESET_GRACE_SECONDS, max(self._executor.timeout, MIN_CLOSE_PATIENCE)

    def interrupt(self) -> None:
        self._executor.interrupt()

    async def idle(self) -> None:
        await self._executor.idle()

    async def run_close(self) -> None:
        if hasattr(self, "_environment"):
            await self._executor.call(self._environment.close)

    def release(self) -> None:
        self._executor.close()


class InProcessRuntime(Runtime):
    """Implements `Runtime` for the isolation "none"."""

    def __init__(self, env_spec: EnvSpec, sample: Environment, settings: RuntimeSettings) -> None:
        self.env_spec, self.environment = env_spec, env_spec.load_class()
        self.task_source = InProcessTaskSource(env_spec, settings)
        self.timeout = settings.env_timeout
        self.has_grader = overrides(self.environment, "grade")
        self.closer = Closer(env_spec.name, overrides(self.environment, "close"), settings)
        self.rules = ForkRules(
            always_replay=self.environment.branching == "replay",
            volatile=VolatileText(sample.volatile_patterns, env_spec.name),
            sharing=SharingHistory(env_spec.name),
        )

    async def open(self, split: str, task: Task, seed: int) -> tuple[EnvInstance, list[Message]]:
        return await CopyOrReplayInstance.open(
            functools.partial(self._open, task, seed), self.rules
        )

    async def _open(self, task: Task, seed: int) -> tuple[InProcessInstance, list[Message]]:
        instance = InProcessInstance(self, task)
        try:
            return instance, await instance.reset(seed)
        except BaseException:
            await self.closer.abandon(instance)
            raise

    async def stop(self) -> None:
        await self.closer.stop()


def _calls(command: Command, caller: Environment) -> contextlib.AbstractAsyncContextManager[None]:
    scope = call_scope.get()
    return serving_calls(scope, command, caller) if scope else contextlib.nullcontext()


def _through_json(evidence: Any) -> Any:
    """Return evidence as it would arrive from a process, so that isolation changes no grade."""
    return json.loads(json.dumps(evidence))
