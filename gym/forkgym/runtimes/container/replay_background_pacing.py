"""Keeps a replay from running ahead of its background processes.

A policy starts a server in one turn and calls it in the next, and the model's reply gives the
server time to start. A replay has no such pause. So before each step, it waits until its background
processes have come as far as they had in the episode that it repeats.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from forkgym.runtimes.container.background_activity import Activity
from forkgym.runtimes.container.container import Container
from forkgym.runtimes.forking.replay import Diverged

MAX_USED_SECONDS, MAX_WALL_SECONDS = 60, 300


class Moment(NamedTuple):
    """A moment holds the activity of each of an episode's containers between two steps."""

    activities: list[Activity]
    pause: float
    """This many seconds had passed since the last step."""
    age: float
    """This many seconds had passed since the reset, so no job's timer had run for longer."""


class Pacing:
    """Records the moment before each step of the episode that has `containers`."""

    def __init__(self, containers: list[Container]) -> None:
        self._containers = containers
        self._began = self._last_step = time.monotonic()
        self.moments: list[Moment] = []

    def inherit(self, parent: Pacing) -> None:
        self._began, self.moments = parent._began, list(parent.moments)

    def record_step(self, before: Moment) -> None:
        self.moments.append(before)
        self._last_step = time.monotonic()

    async def settled_moment(self) -> Moment:
        activities = [await each._background.settled() for each in list(self._containers)]
        now = time.monotonic()
        return Moment(activities, now - self._last_step, now - self._began)

    async def catch_up(self, moment: Moment, where: str) -> None:
        """Wait until the processes are as at `moment`. Raise `Diverged` if they never are."""
        for container, goal in zip(list(self._containers), moment.activities, strict=False):
            # Busy processes may have been seen in a passing state, so they only get as much time.
            seconds = min(moment.pause if goal.is_busy else moment.age + 1, MAX_USED_SECONDS)
            now = await container._background.wait_for(
                goal.is_reached_by, seconds, MAX_WALL_SECONDS
            )
            if not (goal.is_busy or goal.is_reached_by(now)):
                raise Diverged(f"{where}: the background now runs {now}, and ran {goal}.")
