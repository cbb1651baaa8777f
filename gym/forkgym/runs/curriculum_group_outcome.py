"""Sums up how a group did, for a run that adapts to its results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from forkgym.records import env_reward, is_solved, players_of
from forkgym.run_data.settings import RunRequest
from forkgym.sampling.advantages.agents_and_turns import can_teach
from forkgym.sampling.advantages.group_baselines import has_variance
from forkgym.sampling.prefixes.trajectory import GivenPrefix, Trajectory, shortest_success


class GroupOutcome(NamedTuple):
    """Holds what a finished group says about its task, whether or not the group is dropped."""

    pass_rate: float | None
    """This is the share of the scored rollouts that solved the task, or None if all failed."""
    scores_differ: bool
    """With partial credit or in a game, a group can teach although no rollout passes."""
    prefix: GivenPrefix | None
    success: Trajectory | None


def outcome_of(
    group: Mapping[str, Any], prefix: GivenPrefix | None, request: RunRequest
) -> GroupOutcome:
    min_reward = request.sampling.search.min_reward
    scored = [rollout for rollout in group["rollouts"] if not rollout["failure"]]
    if not scored:
        return GroupOutcome(None, False, prefix, None)
    passed = sum(is_solved(rollout, min_reward) for rollout in scored)
    if any(map(players_of, scored)):
        differ = can_teach(scored)
    else:
        differ = has_variance([r["rewards"].get("reward/success", env_reward(r)) for r in scored])
    success = shortest_success(group, min_reward) if request.adaptive.uses_successes else None
    return GroupOutcome(passed / len(scored), differ, prefix, success)
