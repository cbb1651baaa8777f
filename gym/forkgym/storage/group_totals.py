"""Adds up each group's reward keys and other figures, so a run is charted without opening groups.

A rollout's summary has fixed columns. These rows hold what varies from one environment to another,
as named sums. Like the summaries, they stay when their group is dropped or pruned. Groups that an
older forkgym stored have none.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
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
    version: int | None
    prefix_turns: int
    """This is 0 unless the group started from the middle of a known trajectory."""
    scored: int
    """This counts the rollouts in the sums. Failed ones are left out."""
    sums: str
    """This is a JSON object, which SQLite can add up."""


def group_totals(
    number: int, group: Mapping[str, Any], summaries: Sequence[Summary]
) -> list[Totals]:
    """Return at least one row for a group, given the summaries of its rollouts."""
    parts: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
    for rollout, summary in zip(group["rollouts"], summaries, strict=True):
        if not rollout["failure"]:
            parts.setdefault((summary.version, *rollout["rewards"]), []).append(rollout)
    rows, given = [], group.get("prefix_turns") or 0
    for part, ((version, *_), rollouts) in enumerate((parts or {(None,): []}).items()):
        sums: dict[str, float] = {}
        for rollout in rollouts:
            for name, amount in _amounts(rollout):
                sums[name] = sums.get(name, 0) + amount
        text = orjson.dumps(sums).decode()
        rows.append(Totals(number, part, group["env"], version, given, len(rollouts), text))
    return rows


def _amounts(rollout: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield what a scored rollout adds to each sum. A name that a user chose follows a colon."""
    yield "solved", is_solved(rollout)
    if "env_reward" in rollout:
        yield "shaping", rollout["reward"] - rollout["env_reward"]
    if rollout.get("masked"):
        yield "masked", 1
    for key, value in rollout["rewards"].items():
        yield f"key:{key}", value
    for agent in rollout.get("agents") or ():
        yield f"agents:{agent['role']}", 1
        if agent["reward"] is not None:
            yield f"rewarded:{agent['role']}", 1
            yield f"role:{agent['role']}", env_reward(agent)
    for turn in rollout.get("turns") or ():
        if turn["reward"] is not None:
            yield "turn_rewards", turn["reward"]
