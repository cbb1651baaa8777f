"""Measures one finished group, whether it is delivered or dropped.

This runs where the group is packed, so that on a cluster the service opens no group.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkgym.endings import StopReason
from forkgym.sampling.search.delivered_tree import is_search
from forkgym.storage.group_totals import RewardSums
from forkgym.storage.rollout_summaries import Summary
from forkgym.tracking.sample_transcript_text import transcript_of

# These are the levels of detail. A run without a tracker pays only for the first.
REWARDS, ALL_FIGURES, WITH_TRANSCRIPT = range(3)

TRUE_START = "true_start"


class GroupFigures(NamedTuple):
    """Holds what one group adds to a chart."""

    env: str
    split: str
    kind: str
    """This is `true_start`, `from_middle` or `search`. Kinds are never averaged together."""
    means: dict[str, float]
    """These are means over the scored rollouts. A group with none has no reward among them."""
    counts: Mapping[str, int] = {}
    """These count events, such as stop reasons, among all the rollouts."""
    rollouts: int = 0
    dropped: str | None = None
    version: int | None = None
    """This is the weight version of the oldest token of the scored rollouts."""
    transcript: str | None = None
    by_version: Sequence[GroupFigures] = ()
    """If the rollouts began under several versions, this has the figures of each version's."""


def group_figures(
    group: Mapping[str, Any],
    rows: Sequence[Summary],
    sums: Sequence[RewardSums],
    dropped: str | None,
    detail: int,
) -> GroupFigures:
    """Measure a group, given its rollouts' summaries and sums, and why it is dropped, if so."""
    kind = "from_middle" if group.get("prefix_turns") else TRUE_START
    if kind == TRUE_START and is_search(group):
        kind = "search"
    names, rewards = (group["env"], group["split"], kind), _reward_means(sums)
    if detail == REWARDS:
        return GroupFigures(*names, rewards)

    shared = _whole_group_means(group, rewards.get("pass_rate"))
    versions = sorted({part.version for part in sums if part.version is not None})
    oldest = versions[0] if versions else None

    def figures_of(members: Sequence[int], rewards: dict[str, float]) -> GroupFigures:
        means, counts = _measured(group, rows, members)
        return GroupFigures(*names, rewards | means | shared, counts, len(members), dropped)

    def part_of(version: int) -> GroupFigures:
        """Rollouts that failed or have no tokens go with the oldest version."""
        own = (version, None) if version == oldest else (version,)
        members = [row.member for row in rows if (None if row.failure else row.version) in own]
        rewards = _reward_means([part for part in sums if part.version in own])
        return figures_of(members, rewards)._replace(version=version)

    return figures_of(range(len(rows)), rewards)._replace(
        version=oldest,
        transcript=transcript_of(group, oldest) if detail == WITH_TRANSCRIPT else None,
        by_version=[part_of(version) for version in versions] if len(versions) > 1 else (),
    )


def reward_name(key: str) -> str:
    """Return the name under which a reward key is shown.

    >>> reward_name("reward/success"), reward_name("pass_rate")
    ('reward/success', 'reward_key/pass_rate')
    """
    return key if key.startswith("reward/") else f"reward_key/{key}"


def _reward_means(parts: Sequence[RewardSums]) -> dict[str, float]:
    if not parts:
        return {}
    scored, reward = 0, 0.0
    totals: dict[str, float] = {}
    covered: dict[str, int] = {}
    for part in parts:
        scored, reward = scored + part.scored, reward + part.reward
        for name, amount in part.sums.items():
            totals[name] = totals.get(name, 0) + amount
            covered[name] = covered.get(name, 0) + part.scored
    means = {"mean_reward": reward / scored, "pass_rate": totals["solved"] / scored}
    for name, total in totals.items():
        kind, _, chosen = name.partition(":")
        if kind == "key":
            means[reward_name(chosen)] = total / covered[name]
        elif kind == "role":
            means[f"role_reward/{chosen}"] = total / totals[f"rewarded:{chosen}"]
        elif kind == "shaping":
            means["shaped_reward"] = (reward + total) / scored
        elif kind == "turn_rewards":
            means[name] = total / scored
    return means


def _whole_group_means(group: Mapping[str, Any], pass_rate: float | None) -> dict[str, float]:
    """Return the figures that describe a group, and not its single rollouts."""
    means: dict[str, float] = {}
    if pass_rate is not None:
        means |= {"any_passed": float(pass_rate > 0), "all_passed": float(pass_rate == 1)}
    if given := group.get("prefix_turns"):
        means["prefix_turns"] = given
    versions = {
        span["version"]
        for rollout in group["rollouts"]
        if not rollout["failure"]
        for sequence in rollout["sequences"]
        for span in sequence["policy_versions"]
    }
    if versions:
        means["mixed_versions"] = float(len(versions) > 1)
    return means


def _measured(
    group: Mapping[str, Any], rows: Sequence[Summary], members: Sequence[int]
) -> tuple[dict[str, float], dict[str, int]]:
    """Return the mean lengths and times of these rollouts, and the counts of their events."""
    values: dict[str, list[float]] = defaultdict(list)
    counts = Counter({f"stop_reasons/{reason.value}": 0 for reason in StopReason})
    counts["incidents/cut_off"] = 0  # Its chart exists before the first reply is cut off.
    for member in members:
        rollout, row = group["rollouts"][member], rows[member]
        counts[f"stop_reasons/{row.stop_reason}"] += 1
        counts.update({f"incidents/{name}": n for name, n in rollout["incidents"].items()})
        if "shaping" in group:
            counts["masked"] += rollout.get("masked", False)
        if row.failure:
            counts[f"failures/{row.failure}"] += 1
            continue
        values["lengths/turns"].append(max(row.turns - group.get("prefix_turns", 0), 0))
        if sequences := rollout["sequences"]:
            values["lengths/sampled_tokens"].append(row.tokens)
            values["lengths/context_tokens"].append(max(len(s["token_ids"]) for s in sequences))
        for name, seconds in rollout["timings"].items():
            values[f"seconds/{name}"].append(seconds)
    return {name: sum(each) / len(each) for name, each in values.items()}, dict(counts)
