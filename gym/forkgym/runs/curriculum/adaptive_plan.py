"""Gives each group of a run its task and its prefix, from the results of the groups before it.

The task plan still decides which part of a mix each group belongs to, so the weights hold. A
group's task is noted together with the start of the group, and what the group taught is noted
together with its end. After a crash, each running group therefore gets the same task again, and
no result counts twice.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from forkgym.runs.curriculum.reference_solutions import LOOK_AHEAD, ReferenceSolutions
from forkgym.runs.curriculum.start_points import StartPoints
from forkgym.runs.curriculum.stored_successes import (
    StoredSuccesses,
    keep_shorter,
    successes_in,
    successes_of_run,
)
from forkgym.runs.curriculum.task_choice import CURSOR, RESULTS, Result, TaskChooser, key_of
from forkgym.runs.curriculum_group_outcome import GroupOutcome
from forkgym.runs.run_state import RunState
from forkgym.runs.task_plan import TaskPlan
from forkgym.sampling.prefixes.trajectory import Prefix, Trajectory
from forkgym.sampling.sampler import Assignment

log = logging.getLogger("forkgym")

GROUP_TASK = "group_task"
MAX_WARNINGS = 10


class AdaptivePlan:
    """Joins the choice of tasks, the start points and the trajectories of one run."""

    def __init__(
        self, run_state: RunState, plan: TaskPlan, files: Iterable[Mapping[str, Any]] | None
    ) -> None:
        self._run_state, self._plan, self._files = run_state, plan, files
        self._notes, request = run_state.notes, run_state.request
        self._settings = settings = request.adaptive
        explore = settings.curriculum_explore if settings.curriculum else 1.0
        rest = request.delivery.groups_per_version or 0
        self._choosers = [
            TaskChooser(part, functools.partial(plan.order, part), self._notes, explore, rest)
            for part in range(len(request.parts()))
        ]
        self._start_points = StartPoints(self._notes, settings.prefix_pass_rate)
        self._references, self._successes = ReferenceSolutions(), StoredSuccesses(self._notes)
        self._interrupted: dict[int, Assignment] = {}
        self._trajectories: dict[int, Trajectory] = {}  # These belong to the running groups.
        self._warnings = 0

    async def restore(self) -> None:
        """Go on from the run's notes. A new run first collects the successes that it was given."""
        progress, notes = self._run_state.progress, self._notes
        if self._settings.uses_successes and not progress.started:
            await self._collect_successes()
        await self._start_points.restore()
        cursors, results = await notes.load(CURSOR), await notes.load(RESULTS)
        chosen = {int(index): note for index, note in (await notes.load(GROUP_TASK)).items()}
        chosen = {index: note for index, note in chosen.items() if index in progress.running}
        for part, chooser in enumerate(self._choosers):
            keys = {index: key for index, (owner, key) in chosen.items() if owner == part}
            found = await asyncio.to_thread(chooser.restore, cursors, results, {*keys.values()})
            for index, key in keys.items():
                self._interrupted[index] = found[key]
                chooser.mark_running(found[key])

    async def assign(self, index: int, part: int) -> Assignment:
        """Return the assignment of a group. Call this as the group starts, before any await."""
        if (assignment := self._interrupted.pop(index, None)) is None:
            assignment = self._choosers[part].choose()
            self._notes.put(GROUP_TASK, str(index), (part, key_of(assignment)))
        if not (trajectory := await self._trajectory(assignment)):
            return assignment
        self._trajectories[index] = trajectory
        prefix = self._prefix(assignment, trajectory)
        if self._settings.uses_successes and self._is_untried(assignment, trajectory):
            success = await self._successes.get(key_of(assignment))
            prefix = prefix._replace(fallback=success and self._prefix(assignment, success))
        return replace(assignment, prefix=prefix) if prefix.turns or prefix.fallback else assignment

    def learn(self, index: int, assignment: Assignment, outcome: GroupOutcome) -> None:
        """Learn from a finished group. Call this as the group is stored, with no await between."""
        if not self._run_state.request.delivery.routes_by_ref:  # Or it may be sampled again.
            self._notes.put(GROUP_TASK, str(index), None)
        if outcome.prefix and outcome.prefix.problem and self._warnings < MAX_WARNINGS:
            self._warnings += 1
            what = f"Task {assignment.task.id} of {assignment.env.name}"
            log.warning("%s began at its true start. %s", what, outcome.prefix.problem)
        trajectory = self._trajectories.pop(index, None)
        if (asked := assignment.prefix) and outcome.prefix and not asked.trajectory.is_recorded:
            if outcome.prefix.solved_at_once:
                self._references.discard(assignment)
                assignment = replace(assignment, prefix=asked.fallback)
                trajectory = asked.fallback.trajectory if asked.fallback else None
            elif outcome.prefix.turns or asked.fallback:
                self._references.usable.add(key_of(assignment))
        has_moved = self._move_start(assignment, trajectory, outcome)
        result = _result(outcome, has_moved) if self._settings.curriculum else None
        self._choosers[assignment.part].learn(replace(assignment, prefix=None), result)

    async def _trajectory(self, assignment: Assignment) -> Trajectory | None:
        if self._settings.uses_references:
            upcoming = self._choosers[assignment.part].upcoming(LOOK_AHEAD)
            if solution := await self._references.get(assignment, upcoming):
                return solution
        if self._settings.uses_successes:
            return await self._successes.get(key_of(assignment))
        return None

    def _prefix(self, assignment: Assignment, trajectory: Trajectory) -> Prefix:
        env, key = assignment.env.name, key_of(assignment)
        return Prefix(trajectory, self._start_points.prefix_turns(env, key, trajectory.turns))

    def _is_untried(self, assignment: Assignment, trajectory: Trajectory) -> bool:
        """Return whether it is a reference solution that may yet turn out to give no prefix."""
        return not trajectory.is_recorded and key_of(assignment) not in self._references.usable

    def _move_start(
        self, assignment: Assignment, trajectory: Trajectory | None, outcome: GroupOutcome
    ) -> bool:
        """Update a task's success and start point. Return whether it will start elsewhere."""
        env, key, success = assignment.env.name, key_of(assignment), outcome.success
        if trajectory and outcome.prefix and outcome.prefix.would_fail_again:
            self._successes.forget(key, trajectory)
            trajectory = None
        if success and (
            not trajectory or trajectory.is_recorded or self._is_untried(assignment, trajectory)
        ):
            self._successes.offer(key, success)
        if not trajectory:
            if success:  # The task was solved from its true start.
                self._start_points.place(key, success.turns)
            return False
        if outcome.pass_rate is None:
            return False
        asked = assignment.prefix.turns if assignment.prefix else 0
        given = outcome.prefix.turns if outcome.prefix else 0
        self._start_points.learn(env, key, trajectory.turns, given, outcome.pass_rate)
        following = self._start_points.prefix_turns(env, key, trajectory.turns)
        # If a limit or a problem cut the prefix short, it would do so to a longer one too.
        return following < given or (following > given and given == asked)

    async def _collect_successes(self) -> None:
        """Copy the successes into this run, so that it no longer needs their runs or files."""
        if not (self._files or self._settings.success_runs):
            return
        wanted = await asyncio.to_thread(lambda: {*map(key_of, self._plan.assignments())})
        store, request = self._run_state.store, self._run_state.request
        min_reward = request.sampling.search.min_reward
        found = await asyncio.to_thread(successes_in, self._files or (), min_reward, wanted)
        if self._files and not found:
            log.warning("No success in --success-files is of a task of run %s.", self._run_state.id)
        for run_id in self._settings.success_runs:
            keep_shorter(found, await successes_of_run(store, run_id, min_reward, wanted))
        self._successes.put_all(found)
        log.info("Run %s starts with successes of %d tasks.", self._run_state.id, len(found))


def _result(outcome: GroupOutcome, has_moved: bool) -> Result:
    if outcome.pass_rate is None:
        return Result.UNSCORED
    if outcome.scores_differ or 0 < outcome.pass_rate < 1:
        return Result.MIXED
    if has_moved:
        return Result.MOVED_EARLIER if outcome.pass_rate else Result.MOVED_LATER
    return Result.ALL_PASSED if outcome.pass_rate else Result.NONE_PASSED
