"""Turns a run's tasks into groups of rollouts, and stores each group as soon as it is complete."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from forkgym import log_context, metrics
from forkgym.records import Attempt
from forkgym.runs import single_weight_version_checks, staleness
from forkgym.runs.curriculum.adaptive_plan import AdaptivePlan
from forkgym.runs.distillation import Distillation
from forkgym.runs.failure_limits import FailureLimits
from forkgym.runs.finished_group import Drop, FinishedGroup, GroupHeading, finish_group
from forkgym.runs.group_source import Ending, GroupSource, Member
from forkgym.runs.run_state import RunState
from forkgym.runs.task_plan import TaskPlan
from forkgym.sampling.group_scoring import score_group
from forkgym.sampling.retries import with_retries
from forkgym.sampling.sampler import Assignment
from forkgym.sampling.sampler_settings import USE_TURN_REWARDS
from forkgym.seeds import derive_seed
from forkgym.storage import dropped_groups
from forkgym.storage.background_writer import RETRY_SECONDS
from forkgym.tracking.point_schedule import detail_for
from forkgym.tracking.prometheus_rewards import REWARD_SUMS

log = logging.getLogger("forkgym")

MemberResult = tuple[Member[Any], Attempt]


class _OpenGroup(NamedTuple):
    """Collects the members of a group that is being sampled, by their numbers."""

    heading: GroupHeading
    assignment: Assignment
    size: int
    results: dict[int, MemberResult]


class Scheduler:
    """Starts groups in the order of the task plan, within the run's limits on concurrency."""

    def __init__(
        self,
        run_state: RunState,
        plan: TaskPlan,
        source: GroupSource[Any],
        success_files: Iterable[Mapping[str, Any]] | None = None,
        distillation: Distillation | None = None,
    ) -> None:
        self._distillation = distillation
        self._run_state, self._plan, self._source = run_state, plan, source
        self._request = request = run_state.request
        self._slot_count = max(request.plan.concurrency // request.sampling.lines, 1)
        self._slots = asyncio.Semaphore(self._slot_count)
        adapts = request.adaptive.adapts
        self._adaptive = AdaptivePlan(run_state, plan, success_files) if adapts else None
        self._failure_limits = FailureLimits(request.plan, plan.epoch_size)
        self._may_ignore_turn_rewards = not (
            request.sampling.group.advantage in USE_TURN_REWARDS or run_state.metadata.evaluation_of
        )

    async def run(self) -> None:
        """Sample the remaining groups. Raise `GymError` with the cause if the run fails."""
        run_state, progress = self._run_state, self._run_state.progress
        if self._adaptive:
            await self._adaptive.restore()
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
            # Keep no slot while waiting for room, since `score_group` may need the only one.
            async with self._slots:
                if self._distillation:
                    await self._distillation.wait_for_room()
            if index >= progress.started and not await self._wait_for_room():
                return
            await self._slots.acquire()
            await self._run_state.until(lambda: not self._run_state.draining)
            self._run_state.start_group(index)
            if self._adaptive:
                assignment = await self._adaptive.assign(index, assignment.part)
            size = 1 if assignment.prefix else self._request.sampling.group.members
            group = _OpenGroup(self._heading(assignment, index), assignment, size, {})
            for member in range(size):
                for _ in range(self._slots_of(assignment) - (not member)):
                    await self._slots.acquire()
                tasks.create_task(self._add_member(group, member))

    def _slots_of(self, assignment: Assignment) -> int:
        """Return the slots of one sample. With a prefix, one sample plays all of a group."""
        members = self._request.sampling.group.members
        return min(members, self._slot_count) if assignment.prefix else 1

    def _heading(self, assignment: Assignment, index: int) -> GroupHeading:
        env, task = assignment.env, assignment.task
        skipped_rows = env.skipped_rows.get(assignment.split)
        fields = {
            "run_id": self._run_state.id,
            "group_id": f"{self._run_state.id}-{index}",
            "env": env.name,
            "split": assignment.split,
            "task_id": task.id,
            "seed": self._request.group_seed(index),
            **({"tools": tools} if (tools := env.first_tools(task)) else {}),
            **({"skipped_rows": skipped_rows} if skipped_rows else {}),
            **env.labels_field(task),
            **({"shaping": assignment.shaping} if assignment.shaping else {}),
        }
        return GroupHeading(index, fields, detail_for(self._run_state.progress.tally, index))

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

    async def _add_member(self, group: _OpenGroup, member: int) -> None:
        """Sample one member. The member that ends last also finishes the group."""
        heading, assignment, size, results = group
        results[member] = await self._sample_member(heading, assignment, member)
        if len(results) == size:
            await self._finish_group(heading, assignment, [results.pop(n) for n in range(size)])

    async def _sample_member(
        self, heading: GroupHeading, assignment: Assignment, member: int
    ) -> MemberResult:
        """Sample one member of a group, with retries, and then free its concurrency slot."""
        index, names = heading.number, (assignment.env.name, assignment.task.id)
        number = self._request.plan.number(index)
        seeds = (
            heading.fields["seed"],
            derive_seed(self._request.sampling.rollout.seed, number, member),
        )
        attempts: list[Attempt] = []
        log_context.add(group_id=heading.fields["group_id"], env=names[0], task_id=names[1])

        async def attempt() -> Member[Any]:
            if attempts:
                self._run_state.retry_attempt(attempts.pop())
            attempts.append(await self._run_state.start_attempt(index, *names, member))
            sampled = await self._source.sample(heading, assignment, *seeds)
            self._run_state.end_attempt(attempts[0], sampled.failure)
            for ending in sampled.endings:
                _report_rollout(ending, names[0])
            return sampled

        try:
            return await with_retries(attempt, lambda sampled: sampled.failure), attempts[0]
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # asyncio.TaskGroup ignores a cancelled task, so the group would silently vanish.
            raise RuntimeError(f"A rollout of {names} raised CancelledError by itself.") from error
        finally:
            for _ in range(self._slots_of(assignment)):
                self._slots.release()

    async def _finish_group(
        self, heading: GroupHeading, assignment: Assignment, results: list[MemberResult]
    ) -> None:
        """Store a group whose members have all ended, or drop it."""
        if assignment.env.scores_groups:
            group = await self._score_and_finish(heading, assignment, results)
        else:
            contents = [member.content for member, _ in results]
            group = await self._source.finish(heading, assignment, contents)
        if self._distillation:
            group = await self._distillation.add_logprobs(group)
        single_weight_version_checks.check_group(self._run_state, group)
        for row in group.summaries:
            metrics.ROLLOUTS.labels(assignment.env.name, row.stop_reason).inc()
        if self._request.plan.policy == "model":
            is_evaluation = bool(self._run_state.metadata.evaluation_of)
            REWARD_SUMS.add(group.figures, is_evaluation=is_evaluation)
        if self._may_ignore_turn_rewards and group.has_turn_rewards:
            self._warn_of_turn_rewards(assignment.env.name)
        if self._adaptive and group.outcome:
            self._adaptive.learn(heading.number, assignment, group.outcome)
        if isinstance(group.packed, Drop) and group.packed.kept:
            key = dropped_groups.next_key(self._run_state.progress.dropped)
            self._run_state.notes.put(dropped_groups.KIND, key, group.packed.kept)
        self._run_state.end_group(heading.number, [attempt for _, attempt in results], group)
        cause = group.packed.message if isinstance(group.packed, Drop) else None
        self._failure_limits.check_group(
            heading.number, len(group.summaries), group.failures, cause
        )

    async def _score_and_finish(
        self, heading: GroupHeading, assignment: Assignment, results: list[MemberResult]
    ) -> FinishedGroup:
        """Let the environment score the group. A slot keeps sampling from outrunning a judge."""
        samples = [self._source.opened(member.content) for member, _ in results]
        rollouts = [rollout for sample in samples for rollout in sample.rollouts]
        async with self._slots:
            failure = await score_group(assignment.env, assignment.task, rollouts)
        for _, attempt in results:
            if failure and not attempt["failure"]:
                metrics.FAILURES.labels(assignment.env.name, failure["kind"]).inc()
                self._run_state.end_attempt(attempt, failure)
        return finish_group(heading, samples, self._request)

    def _warn_of_turn_rewards(self, env: str) -> None:
        self._may_ignore_turn_rewards = False
        log.warning(
            "%s rewards single turns, which the advantage %s of run %s does not use. To train on "
            "them, set the advantage to turn_returns.",
            env,
            self._request.sampling.group.advantage,
            self._run_state.id,
        )


def _report_rollout(ending: Ending, env: str) -> None:
    """Report a finished rollout in the metrics and the log."""
    if ending.failure:
        metrics.FAILURES.labels(env, ending.failure["kind"]).inc()
    log_context.event("rollout ended", **ending._asdict())
