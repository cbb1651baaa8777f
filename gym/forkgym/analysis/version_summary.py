"""Summarizes rewards by the weight version that sampled them, for a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

from forkgym.analysis.statistics import Range
from forkgym.analysis.task_means import TaskMeans
from forkgym.records import env_reward, is_solved
from forkgym.sampling.search.delivered_tree import is_search


def version_span(versions: Collection[int]) -> str:
    return f"{len(versions)} weight versions, from {min(versions)} to {max(versions)}"


class VersionSummary:
    """Accumulates scored rollouts, each under the version of its oldest token."""

    def __init__(self, min_reward: float | None, reward_range: Range | None) -> None:
        self._min_reward = min_reward
        self.rewards: dict[int | None, TaskMeans] = defaultdict(lambda: TaskMeans(reward_range))
        self._solved: dict[int | None, dict[str, list[bool]]] = defaultdict(dict)
        self._spanning: Counter[int | None] = Counter()
        self.seen: set[int] = set()

    @property
    def is_mixed(self) -> bool:
        return len(self.seen) > 1

    def add(self, group: Mapping[str, Any]) -> None:
        rewards: dict[int | None, list[float]] = defaultdict(list)
        for rollout in group["rollouts"]:
            if rollout["failure"]:
                continue
            spans = (s for each in rollout["sequences"] for s in each.get("policy_versions", ()))
            self.seen |= (versions := {span["version"] for span in spans})
            rewards[oldest := min(versions, default=None)].append(env_reward(rollout))
            self._spanning[oldest] += len(versions) > 1
            solved = self._solved[oldest].setdefault(group["task_id"], [])
            solved.append(is_solved(rollout, self._min_reward))
        for version, earned in rewards.items():
            self.rewards[version].add(group["task_id"], earned, searched=is_search(group))

    def in_order(self) -> list[int | None]:
        """Return the versions. None comes last, and stands for the rollouts that have none."""
        return sorted(self.rewards, key=lambda version: (version is None, version or 0))

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "version": version,
                "tasks": len(self._solved[version]),
                "rollouts": self.rewards[version].rollouts,
                "with_later_tokens": self._spanning[version],
                "reward": self.rewards[version].mean(),
                "reward_interval": self.rewards[version].interval(),
                "solved": fmean(map(fmean, self._solved[version].values())),
            }
            for version in (self.in_order() if self.seen else ())
        ]
