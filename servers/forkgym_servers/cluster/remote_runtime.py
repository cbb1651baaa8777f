"""Runs the environment instances of a service's interactive episodes on a cluster's workers."""

from __future__ import annotations

import asyncio
import copy
import logging
import secrets
from dataclasses import replace
from typing import Any

from forkgym.environment import Action, Message, Step, Task
from forkgym.errors import Full, GymError
from forkgym.runtimes.close_episode_once import wait_for_cleanup
from forkgym.runtimes.forking.replay import (
    Diverged,
    ReplayLog,
    compare,
    outcome_of,
    ungradable_after_timeout,
)
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.forkserver.pickled_tasks import portable
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure, Runtime
from forkgym.runtimes.service_calls.recording import RecordedCalls, replayed_calls
from forkgym.runtimes.time_limits.fair_timeout import step_budget
from forkgym_servers.cluster.actor_calls import NodeLost
from forkgym_servers.cluster.worker_pool import WorkerHandle, WorkerPool

log = logging.getLogger("forkgym")

WORKER_WAIT_SECONDS = 60.0
# Nodes often die together, and are found dead one by one. But a reset may itself be what kills.
MAX_LOST_WORKERS = 4
CANCELLED_STEP = "A step was cancelled, or outlasted step_timeout."


class ClusterRuntime(Runtime):
    """Opens episodes on workers. `local` lists the tasks, so they are the same for every node."""

    is_remote = True

    def __init__(
        self, env: str, local: Runtime, worker_pool: WorkerPool, volatile: VolatileText
    ) -> None:
        self._env, self._local = env, local
        self._worker_pool, self._volatile = worker_pool, volatile
        self.task_source, self.sandboxed = local.task_source, local.sandboxed

    async def start(self, split: str) -> None:
        await self.task_source.install()
        await self._worker_pool.ready()

    async def open(self, split: str, task: Task, seed: int) -> tuple[EnvInstance, list[Message]]:
        instance = ClusterInstance(self._worker_pool, self._env, split, task, seed, self._volatile)
        return instance, await instance.reset()

    async def stop(self) -> None:
        await self._local.stop()


class ClusterInstance:
    """Implements `EnvInstance` for an instance on a worker.

    If the worker is lost, the actions are replayed on another, and must lead to the same state.
    """

    def __init__(
        self,
        worker_pool: WorkerPool,
        env: str,
        split: str,
        task: Task,
        seed: int,
        volatile: VolatileText,
    ) -> None:
        self._volatile = volatile
        self._worker_pool, self._env, self._start = worker_pool, env, (split, portable(task), seed)
        self._worker: WorkerHandle | None = None
        self._name, self._restored = "", False
        self._why_lost = ""  # If no worker holds the instance, this explains why.
        self._log = ReplayLog([], volatile)
        self._opening_calls: RecordedCalls | None = None

    async def reset(self) -> list[Message]:
        opening = await self._open()
        self._log = ReplayLog(opening, self._volatile)
        return opening

    async def step(self, action: Action) -> Step:
        budget = step_budget.get()
        played: tuple[Step, str, float, RecordedCalls] = await self._call_worker(
            "step", action, budget, None
        )
        if budget:
            budget.used = played[2]
        self._log.record(action, _outcome(*played[:2]), played[3])
        step, restored, self._restored = played[0], self._restored, False
        return replace(step, info={**step.info, "restored": True}) if restored else step

    async def score(self) -> dict[str, float]:
        scores: dict[str, float] = await self._call_worker("score")
        return scores

    async def fork(self) -> EnvInstance:
        twin = copy.copy(self)
        twin._worker, twin._name, twin._log = None, secrets.token_hex(12), self._log.copy()
        try:
            await self._call_worker("fork", self._env, twin._name)
        except BaseException:
            if self._worker:
                self._worker.tell("close", twin._name)
            raise
        assert self._worker
        twin._worker = self._worker
        twin._worker.load += 1
        return twin

    def digest(self) -> str:
        return self._log.turns[-1].outcome["evidence"] if self._log.turns else ""

    async def close(self) -> None:
        if worker := self._detach_worker():  # A task keeps a cancel from stopping the call.
            await wait_for_cleanup([asyncio.create_task(self._close_on(worker))])

    async def _close_on(self, worker: WorkerHandle) -> None:
        try:
            await worker.call("close", self._name)
        except GymError as error:
            log.warning("An episode of %s was not closed: %s", self._env, error)

    async def _call_worker(self, method: str, *arguments: Any) -> Any:
        """Call a method of the instance, after restoring the instance if it has been lost."""
        try:
            if self._worker:
                try:
                    return await self._worker.call(method, self._name, *arguments)
                except NodeLost as lost:
                    self._why_lost = str(lost)
            await self._restore(scoring=method == "score")
            assert self._worker
            return await self._worker.call(method, self._name, *arguments)
        except GymError:
            raise
        except BaseException:
            if method == "step":  # The step may or may not have run, so the state is unknown.
                self._why_lost = CANCELLED_STEP
                self._abandon()
            raise

    async def _restore(self, *, scoring: bool) -> None:
        cause = self._why_lost
        self._abandon()
        try:
            await self._replay()
            if cause != CANCELLED_STEP:  # As on one machine, that replay only undoes the step.
                await self._check_rewards_repeat()
        except BaseException as error:
            self._abandon()
            if not isinstance(error, GymError):
                raise
            why = str(error)
            if isinstance(error, Diverged):
                why = f"the replay diverged {error}"
                if scoring and cause == CANCELLED_STEP:
                    raise ungradable_after_timeout(error) from None
            raise NodeLost(
                f"{cause} The episode could not be restored by replaying its actions: {why} "
                "Reset a new one.",
                code=error.code if cause == CANCELLED_STEP else None,
            ) from None
        self._restored = True
        log.info("%s An episode of %s was restored by replay.", cause, self._env)

    async def _replay(self) -> None:
        await self._log.replay(await self._open(), self._replay_step)

    async def _check_rewards_repeat(self) -> None:
        """Replace a replayed instance with a second one, which must earn the same rewards.

        State that no observation has shown may still show in the rewards. The original can no
        longer be scored, and scoring it after every step would cost too much.
        """
        first = await self._rewards_or_error()
        await self.close()
        await self._replay()
        compare("at its rewards: the score", first, await self._rewards_or_error())

    async def _rewards_or_error(self) -> dict[str, float] | str:
        assert self._worker
        try:
            return dict(await self._worker.call("score", self._name))
        except EnvironmentFailure as error:
            return str(error)

    async def _replay_step(self, action: Action) -> dict[str, Any]:
        assert self._worker
        step, digest, *_ = await self._worker.call(
            "step", self._name, action, None, replayed_calls.get()
        )
        return _outcome(step, digest)

    async def _open(self) -> list[Message]:
        """Reset a new instance on a worker. If that worker is full or lost, try another."""
        full, lost = None, 0
        while True:
            task = (self._env, self._start[1].id)
            worker = self._worker = await self._worker_pool.choose(task, WORKER_WAIT_SECONDS, full)
            worker.load += 1
            self._name = secrets.token_hex(12)
            try:
                start = self._name, self._env, *self._start, self._opening_calls
                opening, self._opening_calls = await worker.call("open", *start)
                return list(opening)
            except BaseException as error:
                self._abandon()
                if isinstance(error, Full) and not full:
                    full = worker
                elif not isinstance(error, NodeLost) or (lost := lost + 1) == MAX_LOST_WORKERS:
                    raise

    def _abandon(self) -> None:
        """Tell the worker to close the instance, without waiting for it."""
        if worker := self._detach_worker():
            worker.tell("close", self._name)

    def _detach_worker(self) -> WorkerHandle | None:
        worker, self._worker = self._worker, None
        if worker:
            worker.load -= 1
        return worker


def _outcome(step: Step, digest: str) -> dict[str, Any]:
    return outcome_of(step) | {"evidence": digest}
