"""Turns a run's tasks into groups of rollouts, and stores each group as soon as it is complete."""

from __future__ import annotations

import asyncio
import logging

from forkgym import log_context, metrics
from forkgym.records import Attempt, Rollout
from forkgym.runs import staleness
from forkgym.runs.failure_limits import FailureLimits
from forkgym.runs.run_state import RunState
from forkgym.runs.task_plan import TaskPlan
from forkgym.sampling.advantages.agents_and_turns import can_teach, has_turn_rewards
from forkgym.sampling.group_assembly import assemble_group
from forkgym.sampling.group_scoring import score_group
from forkgym.sampling.retries import TOO_LONG, with_retries
from forkgym.sampling.sampler import Assignment, Sample, Source
from forkgym.sampling.sampler_settings import USE_TURN_REWARDS
from forkgym.seeds import derive_seed
from forkgym.storage.background_writer import RETRY_SECONDS

log = logging.getLogger("forkgym")

NO_VARIANCE = (
    "The last group had equal rewards. Turn drop_zero_variance off, or choose other tasks."
)

MemberResult = tuple[Sample, Attempt]


class Scheduler:
    """Starts groups in the order of the task plan, within the run's limits on concurrency."""

    def __init__(self, run_state: RunState, plan: TaskPlan, sampler: Source) -> None:
        self._run_state, self._plan, self._sampler = run_state, plan, sampler
        self._request = request = run_state.request
        self._slots = asyncio.Semaphore(max(request.plan.concurrency // request.sampling.lines, 1))
        self._failure_limits = FailureLimits(request.plan, plan.epoch_size)
        self._may_ignore_turn_rewards = request.sampling.group.advantage not in USE_TURN_REWARDS

    async def run(self) -> None:
        """Sample the remaining groups. Raise `GymError` with the cause if the run fails."""
        run_state, progress = self._run_state, self._run_state.progress
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._start_groups(tasks)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        assert not progress.running, "A group was lost."
        while progress.held:
            run_state.set_waiting_for(staleness.next_version_message(progress))
            await run_state.next_change()
        run_state.mark_exhausted()
        self._failure_limits.check_at_end(progress)

    async def _start_groups(self, tasks: asyncio.TaskGroup) -> None:
        progress = self._run_state.progress
        for index, assignment in enumerate(self._plan):
            if index < progress.started and index not in progress.running:
                if not index % 10_000:  # After a restart, a long run skips many groups.
                    await asyncio.sleep(0)
                continue
            await self._slots.acquire()
            if index >= progress.started and not await self._wait_for_room():
                return
            await self._run_state.until(lambda: not self._run_state.draining)
            self._run_state.start_group(index)
            members = []
            for member in range(self._request.sampling.group.members):
                if member:
                    await self._slots.acquire()
                members.append(tasks.create_task(self._sample_member(assignment, index, member)))
            tasks.create_task(self._finish_group(assignment, index, members))

    async def _wait_for_room(self) -> bool:
        """Wait until another group may start. Return False if the run has all its groups."""
        run_state, progress = self._run_state, self._run_state.progress
        while True:
            withheld = sum(progress.dropped.get(why, 0) for why in ("stale", "routes_lost"))
            kept = progress.released + len(progress.held) - withheld - progress.replaced
            wanted = (self._request.plan.max_groups or float("inf")) - kept
            if wanted <= 0 and not progress.pending:
                return False
            reason = staleness.reason_to_wait(
                progress, self._request.delivery, run_state.unacknowledged(progress)
            )
            if wanted <= len(
                progress.running
            ):  # The running groups suffice, unless one is dropped.
                reason = staleness.next_version_message(progress) if progress.held else None
            elif not reason:
                run_state.set_waiting_for(None)
                if not (reason := await run_state.store.low_disk_message()):
                    return True
                run_state.set_waiting_for(reason)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            run_state.set_waiting_for(reason)
            await run_state.next_change()

    async def _sample_member(self, assignment: Assignment, index: int, member: int) -> MemberResult:
        """Sample one member of a group, with retries, and then free its concurrency slot."""
        names, number = (assignment.env.name, assignment.task.id), self._request.plan.number(index)
        seeds = (
            self._request.group_seed(index),
            derive_seed(self._request.sampling.rollout.seed, number, member),
        )
        attempts: list[Attempt] = []
        log_context.add(group_id=f"{self._run_state.id}-{index}", env=names[0], task_id=names[1])

        async def attempt() -> Sample:
            if attempts:
                self._run_state.retry_attempt(attempts.pop())
            attempts.append(await self._run_state.start_attempt(index, *names, member))
            sample = await self._sampler.sample(assignment, *seeds)
            self._run_state.end_attempt(attempts[0], sample.failure)
            for rollout in sample.rollouts:
                _report_rollout(rollout, names[0])
            return sample

        try:
            return await with_retries(attempt, lambda sample: sample.failure), attempts[0]
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # asyncio.TaskGroup ignores a cancelled task, so the group would silently vanish.
            raise RuntimeError(f"A rollout of {names} raised CancelledError by itself.") from error
        finally:
            self._slots.release()

    async def _finish_group(
        self, assignment: Assignment, index: int, members: list[asyncio.Task[MemberResult]]
    ) -> None:
        """Wait for a group's members, and then store the group or drop it."""
        results = [await member for member in members]
        attempts = [attempt for _, attempt in results]
        if assignment.env.scores_groups:
            await self._score_group(assignment, results)
        rollouts, tree = assemble_group([sample for sample, _ in results], self._request.sampling)
        for rollout in rollouts:
            metrics.ROLLOUTS.labels(assignment.env.name, rollout["stop_reason"]).inc()
        failures = [rollout["failure"] for rollout in rollouts if rollout["failure"]]
        if self._may_ignore_turn_rewards and any(map(has_turn_rewards, rollouts)):
            self._warn_of_turn_rewards(assignment.env.name)
        skipped_rows = assignment.env.skipped_rows.get(assignment.split)
        group = {
            "run_id": self._run_state.id,
            "group_id": attempts[0]["group_id"],
            "env": assignment.env.name,
            "split": assignment.split,
            "task_id": assignment.task.id,
            "seed": self._request.group_seed(index),
            **({"tools": tools} if (tools := assignment.env.first_tools(assignment.task)) else {}),
            **({"skipped_rows": skipped_rows} if skipped_rows else {}),
            **assignment.env.labels_field(assignment.task),
            "rollouts": rollouts,
            **({"tree": tree} if tree else {}),
        }
        cause = None
        if too_long := [failure for failure in failures if failure["kind"] in TOO_LONG]:
            self._run_state.drop_group(index, attempts, group, "prompt_too_long")
            failures, cause = [], too_long[0]["message"]
        elif self._request.plan.drop_zero_variance and not can_teach(rollouts):
            unscored = len(rollouts) - len(failures) < 2
            self._run_state.drop_group(
                index, attempts, group, "failed" if unscored else "zero_variance"
            )
            cause = failures[-1]["message"] if unscored else NO_VARIANCE
        else:
            self._run_state.store_group(index, attempts, group, failures)
        self._failure_limits.check_group(index, len(rollouts), failures, cause)

    async def _score_group(self, assignment: Assignment, results: list[MemberResult]) -> None:
        """Let the environment score the group. A slot keeps sampling from outrunning a judge."""
        rollouts = [rollout for sample, _ in results for rollout in sample.rollouts]
        async with self._slots:
            failure = await score_group(assignment.env, assignment.task, rollouts)
        for _, attempt in results:
            if failure and not attempt["failure"]:
                metrics.FAILURES.labels(assignment.env.name, failure["kind"]).inc()
                self._run_state.end_attempt(attempt, failure)

    def _warn_of_turn_rewards(self, env: str) -> None:
        self._may_ignore_turn_rewards = False
        log.warning(
            "%s rewards single turns, which the advantage %s of run %s does not use. To train on "
            "them, set the advantage to turn_returns.",
            env,
            self._request.sampling.group.advantage,
            self._run_state.id,
        )


def _report_rollout(rollout: Rollout, env: str) -> None:
    """Report a finished rollout in the metrics and the log."""
    if failure := rollout["failure"]:
        metrics.FAILURES.labels(env, failure["kind"]).inc()
    outcome = {"stop_reason": rollout["stop_reason"], "reward": rollout["reward"]}
    log_context.event("rollout ended", episode_id=rollout["id"], failure=failure, **outcome)
