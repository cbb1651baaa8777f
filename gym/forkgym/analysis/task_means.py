"""Keeps the mean reward of each task, and gives the interval for the mean of those means."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import KeysView, Sequence
from statistics import fmean

from forkgym.analysis import statistics as estimates


class TaskMeans:
    """Accumulates rewards by task. `low` and `high` are the extremes that any rollout earned."""

    def __init__(self) -> None:
        self._rewards: dict[str, list[float]] = defaultdict(list)
        self.low, self.high = math.inf, -math.inf
        self.rollouts = self._tries = 0
        self._is_binary = True

    def add(self, task: str, rewards: Sequence[float], *, searched: bool) -> None:
        """Add the scored rollouts of a group. Those of a search are one try between them."""
        if rewards:
            self._rewards[task] += rewards
            self.low, self.high = min(self.low, *rewards), max(self.high, *rewards)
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
        return estimates.reward_interval([*self.by_task().values()], self.low, self.high, trials)
