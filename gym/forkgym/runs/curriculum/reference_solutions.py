"""Fetches reference solutions as a run reaches their tasks, a few at a time."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from forkgym.environment import overrides
from forkgym.errors import GymError
from forkgym.runs.curriculum.task_choice import key_of
from forkgym.sampling.prefixes.trajectory import Trajectory, shortest
from forkgym.sampling.sampler import Assignment

log = logging.getLogger("forkgym")

LOOK_AHEAD = 64


class ReferenceSolutions:
    """Caches solutions. Fetching all at the start would hold up a run of a million tasks."""

    def __init__(self) -> None:
        self._known: dict[str, Trajectory | None] = {}
        self._warned: set[str] = set()
        self.usable: set[str] = set()
        """The solutions of these tasks are known to leave work after their first turn."""

    async def get(
        self, assignment: Assignment, upcoming: Sequence[Assignment]
    ) -> Trajectory | None:
        """Return a task's solution. A fetch may start a process, so it covers `upcoming` too."""
        if not overrides(assignment.env.cls, "solution"):
            return None
        if (key := key_of(assignment)) not in self._known:
            missing = [each for each in upcoming if key_of(each) not in self._known]
            for batch in ([assignment, *missing], [assignment]):
                try:
                    await self._fetch(batch)
                    break
                except GymError as error:
                    cause = error
            else:
                log.warning("The solution of task %s failed. %s", assignment.task.id, cause)
        if not self._known.get(key) and (env := assignment.env.name) not in self._warned:
            self._warned.add(env)
            log.warning(
                "Task %s of %s has no reference solution of several turns, so no part of one can "
                "be given to it or to other such tasks.",
                assignment.task.id,
                env,
            )
        return self._known.get(key)

    def discard(self, assignment: Assignment) -> None:
        """Stop giving a solution whose first turn solves its task."""
        self._known[key_of(assignment)] = None
        if (env := assignment.env.name) not in self._warned:
            self._warned.add(env)
            log.warning(
                "The reference solution of task %s of %s solves it in its first turn, so no part "
                "of it can be given. Such tasks get a prefix only from a success, with start_from "
                "successes or both.",
                assignment.task.id,
                env,
            )

    async def _fetch(self, batch: Sequence[Assignment]) -> None:
        source = batch[0].env.runtime.task_source
        solutions = await source.solutions([each.task for each in batch])
        for each, actions in zip(batch, solutions, strict=True):
            self._known[key_of(each)] = shortest([Trajectory.of_solution(actions)])
