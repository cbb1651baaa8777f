"""Decides how many turns of a trajectory each task's groups are given, and learns that.

A start point is kept as the number of turns that are *left* to the model. That says how hard the
rest is, and so it carries over to a task whose trajectory is longer or shorter.
"""

from __future__ import annotations

from forkgym.runs.live_run_notes import RunNotes

OF_TASKS, OF_ENVIRONMENTS = "turns_left", "new_tasks_turns_left"
NEW_TASK_WEIGHT = 0.25
"""One new task moves the start point of its environment's new tasks this share of the way."""


def moved(left: int, pass_rate: float, enough: float) -> int:
    """Return the turns to leave next time, after a group that had `left` turns left.

    >>> [moved(12, rate, 0.5) for rate in (0, 0.25, 0.5, 1)]
    [8, 12, 15, 24]
    >>> [moved(1, rate, 0.5) for rate in (0, 0.25, 0.5, 1)]
    [1, 1, 2, 2]
    """
    if pass_rate == 1:
        return 2 * left
    if pass_rate >= enough:
        return left + max(left // 4, 1)
    return left if pass_rate else max(left - max(left // 3, 1), 1)


class StartPoints:
    """Holds the start point of each task that has been played, and of each environment's others."""

    def __init__(self, notes: RunNotes, enough: float) -> None:
        self._notes, self._enough = notes, enough
        self._of_tasks: dict[str, int] = {}
        self._of_environments: dict[str, float] = {}

    async def restore(self) -> None:
        self._of_tasks = await self._notes.load(OF_TASKS)
        self._of_environments = await self._notes.load(OF_ENVIRONMENTS)

    def prefix_turns(self, env: str, key: str, length: int) -> int:
        """Return how many turns to give of a trajectory that has `length` turns."""
        left = self._of_tasks.get(key) or round(self._of_environments.get(env, 1))
        return max(length - left, 0)

    def learn(self, env: str, key: str, length: int, given: int, pass_rate: float) -> None:
        """Move a task's start point after a group that was given `given` of `length` turns."""
        target = moved(length - given, pass_rate, self._enough)

        def from_(current: float) -> float:
            """The group may have started elsewhere, and its result points only one way."""
            if pass_rate >= self._enough:
                return max(current, target)
            return min(current, target) if not pass_rate else target

        if key not in self._of_tasks:
            shared = self._of_environments.get(env, 1.0)
            # A short trajectory that was solved at times says nothing against a longer rest.
            if given or not pass_rate or target > shared:
                shared += NEW_TASK_WEIGHT * (from_(shared) - shared)
                self._of_environments[env] = shared
                self._notes.put(OF_ENVIRONMENTS, env, shared)
        self.place(key, min(int(from_(self._of_tasks.get(key, target))), length))

    def place(self, key: str, left: int) -> None:
        self._of_tasks[key] = left
        self._notes.put(OF_TASKS, key, left)
