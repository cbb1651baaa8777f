"""Turns a run's tasks into groups of rollouts, each stored as soon as it is complete."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from forkgym.environment import Action, Task
from forkgym.episode import Failure
from forkgym.errors import BadRequest, GymError
from forkgym.hosting.pool import EpisodePool
from forkgym.hosting.served import ServedEnvironment
from forkgym.policy.engine import ContextOverflow, Engine
from forkgym.policy.engines.hosted import HostedModel
from forkgym.records import Rollout
from forkgym.runs.journal import Journal
from forkgym.runs.settings import RunRequest
from forkgym.sampling.advantages import centered
from forkgym.sampling.hosted import HostedPlayer
from forkgym.sampling.linear import play
from forkgym.sampling.players import ModelPlayer, Player, ReferencePlayer
from forkgym.sampling.seeds import derive

EngineSource = Callable[[], Awaitable[Engine | HostedModel]]

RETRY_DELAYS = (0.2, 1.0)
MAX_FAILED_GROUPS_IN_A_ROW = 32


@dataclass(frozen=True)
class Assignment:
    """One group to sample. `solution` is set when the reference plays."""

    split: str
    task: Task
    solution: Sequence[Action] | None = None


class Scheduler:
    def __init__(
        self,
        request: RunRequest,
        env: ServedEnvironment,
        pool: EpisodePool,
        engine: EngineSource,
        journal: Journal,
    ) -> None:
        self._request, self._env, self._pool = request, env, pool
        self._engine, self._journal = engine, journal
        self._slots = asyncio.Semaphore(request.concurrency)
        self._failed_in_a_row = 0

    async def run(self, assignments: Sequence[Assignment]) -> None:
        """Sample every group. Raises `GymError` with the cause if the run cannot go on."""
        hopeless = min(len(assignments), MAX_FAILED_GROUPS_IN_A_ROW)
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, assignment in enumerate(assignments):
                    members = []
                    for member in range(self._request.group_size):
                        await self._slots.acquire()
                        members.append(tasks.create_task(self._sample(assignment, index, member)))
                    tasks.create_task(self._deliver(assignment, index, members, hopeless))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _sample(self, assignment: Assignment, index: int, member: int) -> tuple[Rollout, int]:
        """One rollout, and how often it had to be started again."""
        try:
            rollout = await self._attempt(assignment, index, member)
            for retries, delay in enumerate(RETRY_DELAYS):
                if not _worth_retrying(rollout["failure"]):
                    return rollout, retries
                await asyncio.sleep(delay)
                rollout = await self._attempt(assignment, index, member)
            return rollout, len(RETRY_DELAYS)
        finally:
            self._slots.release()

    async def _attempt(self, assignment: Assignment, index: int, member: int) -> Rollout:
        request = self._request
        settings = request.model_copy(update={"seed": derive(request.seed, index, member)})
        engine = None if assignment.solution else await self._engine()
        split, task = assignment.split, assignment.task
        async with self._pool.borrowed(self._env, split, task, request.seed + index) as episode:
            player: Player
            if isinstance(engine, HostedModel):
                player = HostedPlayer(engine, settings, episode.tools)
            elif engine:
                player = ModelPlayer(engine, settings, episode.tools, session=episode.id)
            else:
                player = ReferencePlayer(assignment.solution or ())
            return await play(episode, player, settings)

    async def _deliver(
        self,
        assignment: Assignment,
        index: int,
        members: list[asyncio.Task[tuple[Rollout, int]]],
        hopeless: int,
    ) -> None:
        results = [await member for member in members]
        rollouts = [rollout for rollout, _ in results]
        rewards = [None if rollout["failure"] else rollout["reward"] for rollout in rollouts]
        for rollout, advantage in zip(rollouts, centered(rewards), strict=True):
            rollout["advantage"] = advantage
        heading = {
            "group_id": f"{self._journal.status['run_id']}-{index}",
            "env": self._env.name,
            "split": assignment.split,
            "task_id": assignment.task.id,
            "seed": self._request.seed + index,
        }
        await self._journal.add(heading, rollouts, retries=sum(count for _, count in results))

        failures = [rollout["failure"] for rollout in rollouts if rollout["failure"]]
        self._failed_in_a_row = self._failed_in_a_row + 1 if len(failures) == len(rollouts) else 0
        if self._failed_in_a_row >= hopeless:
            raise GymError(f"Every rollout is failing. The last cause: {failures[-1]['message']}")


def _worth_retrying(failure: Failure | None) -> bool:
    return failure is not None and failure["kind"] not in (BadRequest.code, ContextOverflow.code)
