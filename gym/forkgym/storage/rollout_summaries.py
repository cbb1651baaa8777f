"""Summarizes each rollout in one row, so a run can be charted without opening its groups.

The web page reads these rows on a read-only connection, so it never delays the writer, and works
the same without a service.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from forkgym.endings import FailureKind
from forkgym.records import env_reward, sampled_tokens, sampled_turns


class Summary(NamedTuple):
    """Holds the figures of one rollout that the web page charts and filters by."""

    number: int
    """This is the index of the rollout's group."""
    member: int
    kept: bool
    """This is false if the group was dropped or pruned. The row stays, to keep charts unbiased."""
    has_tree: bool
    ended: float | None
    env: str
    task_id: str
    version: int | None
    """This is the weight version of the rollout's oldest token."""
    reward: float | None
    """This is None if the rollout failed, since a failure is not a zero."""
    advantage: float | None
    stop_reason: str
    failure: str | None
    turns: int
    """This includes the turns of a prefix."""
    tokens: int
    new_tokens: int
    """The leaves of a search share tokens, so the first leaf counts those of the whole tree."""
    seconds: float | None


def summaries(
    number: int, group: Mapping[str, Any], ended: float | None, *, kept: bool = True
) -> list[Summary]:
    """Return one row for each rollout of a group."""
    rows, tree, given = [], group.get("tree"), group.get("prefix_turns") or 0
    for member, rollout in enumerate(group["rollouts"]):
        sequences, failure = rollout["sequences"], rollout["failure"]
        versions = (span["version"] for s in sequences for span in s.get("policy_versions", ()))
        tokens = sampled_tokens(rollout)
        rows.append(
            Summary(
                number=number,
                member=member,
                kept=kept,
                has_tree=bool(tree),
                ended=ended,
                env=group["env"],
                task_id=group["task_id"],
                version=min(versions, default=None),
                reward=None if failure else env_reward(rollout),
                advantage=rollout.get("advantage"),
                stop_reason=rollout["stop_reason"],
                failure=failure.get("kind", FailureKind.UNKNOWN.value) if failure else None,
                turns=given + sampled_turns(rollout, given),
                tokens=tokens,
                new_tokens=tree["tokens"] * (not member) if tree else tokens,
                seconds=sum(rollout["timings"].values()) if rollout.get("timings") else None,
            )
        )
    return rows
