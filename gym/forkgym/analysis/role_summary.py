"""Summarizes the rewards that turns and single agents earned, for a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from forkgym.analysis.saved_groups import Saved
from forkgym.records import env_reward


class RoleSummary:
    """Accumulates scored rollouts. Each agent weighs the same in its role's mean."""

    def __init__(self) -> None:
        self._agents: Counter[str] = Counter()
        self._rewarded: Counter[str] = Counter()
        self._totals: dict[str, float] = defaultdict(float)
        self._rollouts = 0
        self._turn_total: float | None = None

    def add(self, rollout: Saved) -> None:
        self._rollouts += 1
        for agent in rollout.get("agents") or ():
            self._agents[agent["role"]] += 1
            if agent["reward"] is not None:
                self._rewarded[agent["role"]] += 1
                self._totals[agent["role"]] += env_reward(agent)
        for turn in rollout.get("turns") or ():
            if turn["reward"] is not None:
                self._turn_total = (self._turn_total or 0.0) + turn["reward"]

    def fields(self) -> dict[str, Any]:
        """Return the fields `roles` and `turn_rewards` of a report's summary."""
        means = {role: self._totals[role] / count for role, count in self._rewarded.items()}
        return {
            "roles": {
                role: {"agents": count, "reward": means.get(role)}
                for role, count in self._agents.items()
            },
            "turn_rewards": self._turn_total and self._turn_total / self._rollouts,
        }
