"""Measures one finished group, whether it is delivered or dropped.

This runs where the group is packed, so that on a cluster the service opens no group.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from forkgym.endings import StopReason
from forkgym.records import env_reward, is_solved, sampled_tokens
from forkgym.storage.rollout_summaries import Summary
from forkgym.tracking.transcript import transcript_of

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


def group_figures(
    group: Mapping[str, Any],
    rows: Sequence[Summary],
    dropped: str | None,
    min_reward: float | None,
    detail: int,
) -> GroupFigures:
    """Measure a group, given the summary of each of its rollouts and why it is dropped, if so."""
    rollouts = group["rollouts"]
    kind = "from_middle" if group.get("prefix_turns") else TRUE_START
    if kind == TRUE_START and "tree" in group:
        kind = "search"
    scored = [rollout for rollout in rollouts if not rollout["failure"]]
    means = _reward_means(scored, min_reward)
    if detail == REWARDS:
        return GroupFigures(group["env"], group["split"], kind, means)

    values: dict[str, list[float]] = defaultdict(list)
    counts = Counter({f"stop_reasons/{reason.value}": 0 for reason in StopReason})
    for rollout, row in zip(rollouts, rows, strict=True):
        counts[f"stop_reasons/{row.stop_reason}"] += 1
        counts.update({f"incidents/{name}": n for name, n in rollout["incidents"].items()})
        if "shaping" in group:
            counts["masked"] += rollout.get("masked", False)
        if row.failure:
            counts[f"failures/{row.failure}"] += 1
            continue
        for name, value in _measures(rollout, row):
            values[name].append(value)
    means |= {name: sum(each) / len(each) for name, each in values.items()}
    if scored:
        means["any_passed"] = float(means["pass_rate"] > 0)
        means["all_passed"] = float(means["pass_rate"] == 1)
    if kind == "from_middle":
        means["prefix_turns"] = group["prefix_turns"]
    versions = {
        span["version"]
        for rollout in scored
        for sequence in rollout["sequences"]
        for span in sequence["policy_versions"]
    }
    if versions:
        means["mixed_versions"] = float(len(versions) > 1)
    version = min(versions, default=None)
    transcript = transcript_of(group, version) if detail == WITH_TRANSCRIPT else None
    names = group["env"], group["split"], kind
    return GroupFigures(*names, means, dict(counts), len(rollouts), dropped, version, transcript)


def reward_name(key: str) -> str:
    """Return the name under which a reward key is shown.

    >>> reward_name("reward/success"), reward_name("pass_rate")
    ('reward/success', 'reward_key/pass_rate')
    """
    return key if key.startswith("reward/") else f"reward_key/{key}"


def _reward_means(
    scored: Sequence[Mapping[str, Any]], min_reward: float | None
) -> dict[str, float]:
    if not (count := len(scored)):
        return {}
    means = {
        "mean_reward": sum(map(env_reward, scored)) / count,
        "pass_rate": sum([is_solved(rollout, min_reward) for rollout in scored]) / count,
    }
    if any("env_reward" in rollout for rollout in scored):
        means["shaped_reward"] = sum([rollout["reward"] for rollout in scored]) / count
    by_key = [rollout["rewards"] for rollout in scored]
    for key in {key for rewards in by_key for key in rewards}:
        values = [rewards[key] for rewards in by_key if key in rewards]
        means[reward_name(key)] = sum(values) / len(values)
    return means


def _measures(rollout: Mapping[str, Any], row: Summary) -> Iterator[tuple[str, float]]:
    """Yield a scored rollout's lengths and times, and the rewards of its agents."""
    yield "lengths/turns", row.turns
    if sequences := rollout["sequences"]:
        yield "lengths/sampled_tokens", sampled_tokens(rollout)
        yield "lengths/context_tokens", max(len(each["token_ids"]) for each in sequences)
    for name, seconds in rollout["timings"].items():
        yield f"seconds/{name}", seconds
    for agent in rollout.get("agents") or ():
        if agent["reward"] is not None:
            yield f"role_reward/{agent['role']}", env_reward(agent)
    for turn in rollout.get("turns") or ():
        if turn["reward"] is not None:
            yield "turn_reward", turn["reward"]
