"""Turns a run's tasks into groups of rollouts, each stored as soon as it is complete."""

from __future__ import annotations

import asyncio

from forkgym import packing
from forkgym.hosting.pool import EpisodePool
from forkgym.policy.engine import Engine
from forkgym.policy.engines.hosted import HostedModel
from forkgym.records import Attempt, Rollout
from forkgym.runs import gate
from forkgym.runs.health import Health
from forkgym.runs.journal import Journal, end_attempt
from forkgym.runs.plan import Assignment, Plan
from forkgym.runs.writer import RETRY_SECONDS
from forkgym.sampling.advantages import advantages, has_variance
from forkgym.sampling.hosted import HostedPlayer
from forkgym.sampling.linear import play
from forkgym.sampling.pace import Pace
from forkgym.sampling.players import ModelPlayer, Player, ReferencePlayer
from forkgym.sampling.retries import HOPELESS, RETRY_DELAYS, TOO_LONG
from forkgym.sampling.seeds import derive
from forkgym.sampling.settings import RolloutSettings

NO_VARIANCE = "The last had equal rewards. Turn drop_zero_variance off, or choose other tasks."

Result = tuple[Rollout, Attempt]


class Scheduler:
    def __init__(
        self, journal: Journal, plan: Plan, pool: EpisodePool, engine: Engine | HostedModel | None
    ) -> None:
        self._journal, self._plan, self._pool, self._engine = journal, plan, pool, engine
        self._request = request = journal.request
        self._settings = RolloutSettings(
            **request.model_dump(include={*RolloutSettings.model_fields})
        )
        self._slots = asyncio.Semaphore(request.concurrency)
        self._pace = Pace(request.request_rate) if request.request_rate else None
        self._health = Health(request, plan.epoch_size)

    async def run(self) -> None:
        """Sample what is left. Raises `GymError` with the cause if the run cannot go on."""
        journal, progress = self._journal, self._journal.progress
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._start_groups(tasks)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        assert not progress.running, "A group was lost."
        while progress.held:
            journal.waiting_for = gate.next_version_wanted(progress)
            await journal.changed()
        progress.exhausted = True
        self._health.check_at_end(progress)

    async def _start_groups(self, tasks: asyncio.TaskGroup) -> None:
        progress = self._journal.progress
        for index, assignment in enumerate(self._plan):
            if index < progress.started and index not in progress.running:
                if not index % 10_000:  # A long run has many to pass over after a restart.
                    await asyncio.sleep(0)
                continue
            await self._slots.acquire()
            if index >= progress.started and not await self._admitted():
                return
            self._journal.begin_group(index)
            members = []
            for member in range(self._request.group_size):
                if member:
                    await self._slots.acquire()
                members.append(tasks.create_task(self._sample(assignment, index, member)))
            tasks.create_task(self._settle(assignment, index, members))

    async def _admitted(self) -> bool:
        """Wait until another group may start. False if the run has all that it wants."""
        journal, progress = self._journal, self._journal.progress
        while True:
            kept = progress.released + len(progress.held) - progress.dropped.get("stale", 0)
            wanted = (self._request.max_groups or float("inf")) - kept
            if wanted <= 0 and not progress.pending:
                return False
            journal.waiting_for = gate.why_closed(progress, self._request, journal.unacked)
            if wanted <= len(progress.running):  # Unless one of them is dropped.
                journal.waiting_for = gate.next_version_wanted(progress) if progress.held else None
            elif not journal.waiting_for:
                journal.waiting_for = await journal.store.lack_of_room()
                if not journal.waiting_for:
                    return True
                await asyncio.sleep(RETRY_SECONDS)
                continue
            await journal.changed()

    async def _sample(self, assignment: Assignment, index: int, member: int) -> Result:
        names = (assignment.env.name, assignment.task.id)
        try:
            for delay in (*RETRY_DELAYS, None):
                attempt = await self._journal.begin_attempt(index, *names, member)
                rollout = await self._play(assignment, self._plan.number(index), member)
                end_attempt(attempt, failure := rollout["failure"])
                if not (delay and failure) or failure["kind"] in HOPELESS:
                    break
                await asyncio.sleep(delay)
                self._journal.retry(attempt)
            return rollout, attempt
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # A task group passes over a cancelled member, and its group would vanish.
            raise RuntimeError(f"A rollout of {names} was cancelled from within.") from error
        finally:
            self._slots.release()

    async def _play(self, assignment: Assignment, number: int, member: int) -> Rollout:
        seed, engine = self._request.seed, self._engine
        settings = self._settings.model_copy(update={"seed": derive(seed, number, member)})
        env, split, task = assignment.env, assignment.split, assignment.task
        async with self._pool.borrowed(env, split, task, seed + number) as episode:
            player: Player
            if isinstance(engine, HostedModel):
                player = HostedPlayer(engine, settings, episode.tools)
            elif engine:
                player = ModelPlayer(engine, settings, episode.tools, session=episode.id)
            else:
                player = ReferencePlayer(assignment.solution or ())
            return await play(episode, player, settings, self._pace)

    async def _settle(
        self, assignment: Assignment, index: int, members: list[asyncio.Task[Result]]
    ) -> None:
        results = [await member for member in members]
        rollouts, attempts = [result[0] for result in results], [result[1] for result in results]
        failures = [rollout["failure"] for rollout in rollouts if rollout["failure"]]
        rewards = [None if rollout["failure"] else rollout["reward"] for rollout in rollouts]
        cause = None
        if too_long := [failure for failure in failures if failure["kind"] in TOO_LONG]:
            self._journal.drop(index, attempts, "prompt_too_long")
            failures, cause = [], too_long[0]["message"]
        elif self._request.drop_zero_variance and not has_variance(rewards):
            unscored = len(rollouts) - len(failures) < 2
            self._journal.drop(index, attempts, "failed" if unscored else "zero_variance")
            cause = failures[-1]["message"] if unscored else NO_VARIANCE
        else:
            gains = advantages(rewards, self._request.advantage)
            for rollout, advantage in zip(rollouts, gains, strict=True):
                rollout["advantage"] = advantage
            group = {
                "run_id": self._journal.id,
                "group_id": attempts[0]["group_id"],
                "env": assignment.env.name,
                "split": assignment.split,
                "task_id": assignment.task.id,
                "seed": self._request.seed + self._plan.number(index),
                **({"tools": assignment.env.tools} if assignment.env.tools else {}),
                "rollouts": rollouts,
            }
            self._journal.keep(index, attempts, packing.pack(group), self._oldest(rollouts))
        self._health.note(index, failures, cause)

    def _oldest(self, rollouts: list[Rollout]) -> int:
        """The version of the oldest token that a trainer would learn from."""
        sequences = [
            s for rollout in rollouts if not rollout["failure"] for s in rollout["sequences"]
        ]
        versions = (span["version"] for s in sequences for span in s["policy_versions"])
        return min(versions, default=self._journal.progress.version)
