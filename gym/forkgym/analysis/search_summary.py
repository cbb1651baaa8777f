"""Summarizes the groups that a tree search made, for a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from forkgym.records import is_solved
from forkgym.sampling.search.delivered_tree import is_search


def note_on_search(env: str) -> str:
    """Return the warning for a search's scores. AppWorld's rules forbid such a comparison."""
    scores = "AppWorld's leaderboard, or with any other" if env == "appworld" else "any"
    return (
        "These are search results: the environment was forked, so the rollouts are not independent "
        f"tries. They are not comparable with {scores} published score."
    )


class SearchSummary:
    """Accumulates the totals of the searches in one environment and split."""

    def __init__(self, min_reward: float | None) -> None:
        self._min_reward = min_reward
        self._totals: Counter[str] = Counter()
        self._stopped: Counter[str] = Counter()
        self._lost_reason = ""

    def add(self, group: Mapping[str, Any]) -> bool:
        """Count a group if a search made it, and return whether one did."""
        if not is_search(group):
            return False
        tree = group["tree"]
        self._stopped[tree["stopped"]] += 1
        self._totals.update(
            searches=1,
            solved=int(any(is_solved(each, self._min_reward) for each in group["rollouts"])),
            calls=tree["calls"],
            tokens=tree["tokens"],
            pairs=len(tree["pairs"]),
            lost_nodes=sum(node.get("lost", False) for node in tree["nodes"]),
        )
        reasons = (node["lost_reason"] for node in tree["nodes"] if node.get("lost_reason"))
        self._lost_reason = self._lost_reason or str(next(reasons, ""))
        return True

    def summary(self, env: str) -> dict[str, Any] | None:
        if not self._totals:
            return None
        return {
            **self._totals,
            **({"lost_reason": self._lost_reason} if self._lost_reason else {}),
            "stopped": dict(self._stopped.most_common()),
            "note": note_on_search(env),
        }
