"""Keeps the mean reward of each task, and gives the interval for the mean of those means."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import KeysView, Sequence
from statistics import fmean

from forkgym.analysis import statistics as estimates
from forkgym.errors import BadRequest


class TaskMeans:
    """Accumulates rewards by task. `low` and `high` are the extremes that any rollout earned.

    `known_range` has the lowest and the highest reward that is possible, if a user gave them.
    """

    def __init__(self, known_range: estimates.Range | None = None) -> None:
        self.known_range = known_range
        self._rewards: dict[str, list[float]] = defaultdict(list)
        self.low, self.high = math.inf, -math.inf
        self.rollouts = self._tries = 0
        self._is_binary = True

    def add(self, task: str, rewards: Sequence[float], *, searched: bool) -> None:
        """Add the scored rollouts of a group. Those of a search are one try between them."""
        if rewards:
            self._rewards[task] += rewards
            self.low, self.high = min(self.low, *rewards), max(self.high, *rewards)
            if (known := self.known_range) and not known[0] <= self.low <= self.high <= known[1]:
                raise BadRequest(
                    f"Task {task} has the reward {self.low if self.low < known[0] else self.high}, "
                    f"which is outside --reward-range {known[0]:g} {known[1]:g}. Widen that range."
                )
            self.rollouts += len(rewards)
            self._tries += 1 if searched else len(rewards)
            self._is_binary &= all(reward in (0, 1) for reward in rewards)

    @property
    def tasks(self) -> KeysView[str]:
        return self._rewards.keys()

    def of(self, task: str) -> float:
        return fmean(self._rewards[task])

    def by_task(self) -> dict[str, float]:
        return {task: fmean(rewards) for task, rewards in self._rewards.items()}

    def mean(self) -> float | None:
        return fmean(self.by_task().values()) if self._rewards else None

    def interval(self) -> estimates.Interval:
        trials = self._tries if self._is_binary else None
        means = [*self.by_task().values()]
        return estimates.reward_interval(means, self.low, self.high, trials, self.known_range)
