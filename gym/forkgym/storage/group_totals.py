"""Adds up each group's reward keys and other figures, so a run is charted without opening groups.

A rollout's summary has fixed columns. These rows hold what varies from one environment to another,
as named sums. Like the summaries, they stay when their group is dropped or pruned. Groups that an
older forkgym stored have none. Trackers and Prometheus take their rewards from the same sums.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from forkgym.records import env_reward, is_solved
from forkgym.storage.rollout_summaries import Summary


class Totals(NamedTuple):
    """Holds the sums over those rollouts of a group that share a version and reward keys."""

    number: int
    """This is the index of the group."""
    part: int
    env: str
    split: str
    version: int | None
    prefix_turns: int
    """This is 0 unless the group started from the middle of a known trajectory."""
    scored: int
    """This counts the rollouts in the sums. Failed ones are left out."""
    sums: str
    """This is a JSON object, which SQLite can add up."""


class RewardSums(NamedTuple):
    """Holds one row of `Totals` before it is serialized."""

    version: int | None
    scored: int
    reward: float
    """This is the sum of the environment's rewards, which the store has in the summaries."""
    sums: dict[str, float]
    """A name that a user chose follows a colon, as in `key:reward/success`."""


def reward_sums(
    group: Mapping[str, Any], summaries: Sequence[Summary], min_reward: float | None
) -> list[RewardSums]:
    """Add up a group's scored rollouts, given the summaries of all its rollouts."""
    parts: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
    for rollout, summary in zip(group["rollouts"], summaries, strict=True):
        if not rollout["failure"]:
            parts.setdefault((summary.version, *rollout["rewards"]), []).append(rollout)
    return [
        RewardSums(key[0], len(each), sum(map(env_reward, each)), _sums(each, min_reward))
        for key, each in parts.items()
    ]


def group_totals(
    number: int, group: Mapping[str, Any], parts: Sequence[RewardSums]
) -> list[Totals]:
    """Return at least one row for a group."""
    env, split, given = group["env"], group["split"], group.get("prefix_turns") or 0
    return [
        Totals(number, at, env, split, version, given, scored, orjson.dumps(sums).decode())
        for at, (version, scored, _, sums) in enumerate(parts or [RewardSums(None, 0, 0, {})])
    ]


def _sums(rollouts: Sequence[Mapping[str, Any]], min_reward: float | None) -> dict[str, float]:
    """Add up scored rollouts that have the same reward keys."""
    sums: dict[str, float] = defaultdict(int)
    sums["solved"] = sum([is_solved(rollout, min_reward) for rollout in rollouts])
    for key in rollouts[0]["rewards"]:
        sums[f"key:{key}"] = sum([rollout["rewards"][key] for rollout in rollouts])
    for rollout in rollouts:
        if "env_reward" in rollout:
            sums["shaping"] += rollout["reward"] - rollout["env_reward"]
        if rollout.get("masked"):
            sums["masked"] += 1
        for agent in rollout.get("agents") or ():
            sums[f"agents:{agent['role']}"] += 1
            if agent["reward"] is not None:
                sums[f"rewarded:{agent['role']}"] += 1
                sums[f"role:{agent['role']}"] += env_reward(agent)
        for turn in rollout.get("turns") or ():
            if turn["reward"] is not None:
                sums["turn_rewards"] += turn["reward"]
    return dict(sums)
