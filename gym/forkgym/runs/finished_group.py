"""Turns a group's samples into all that the store takes of it.

This is nearly all the work on a group that grows with its tokens. It needs nothing of a service, so
a cluster's workers can do it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkgym import group_packing
from forkgym.episode import Failure
from forkgym.run_data.settings import RunRequest
from forkgym.runs.curriculum_group_outcome import GroupOutcome, outcome_of
from forkgym.sampling.advantages.agents_and_turns import can_teach, has_turn_rewards
from forkgym.sampling.group_assembly import assemble_group
from forkgym.sampling.retries import TOO_LONG
from forkgym.sampling.sampler import Sample
from forkgym.storage import dropped_groups
from forkgym.storage.group_totals import Totals, group_totals, reward_sums
from forkgym.storage.rollout_summaries import Summary, summaries
from forkgym.tracking.group_figures import REWARDS, GroupFigures, group_figures


class GroupHeading(NamedTuple):
    """Holds what is known of a group before it is sampled."""

    number: int
    """This is the group's index in the run's task plan."""
    fields: Mapping[str, Any]
    """These are the fields of the delivered group, except its rollouts and its tree."""
    detail: int = REWARDS
    """This says how much to measure of the group, for Prometheus and trackers."""


class Drop(NamedTuple):
    """Says why a group is not delivered."""

    reason: str
    """The run's status counts the group under this name."""
    message: str
    kept: bytes | None = None
    """This is the packed group, if the store keeps it for a while as one of `dropped_groups`."""


NO_VARIANCE = Drop(
    "zero_variance",
    "The last group had equal rewards, not counting masked rollouts. To see why, read the "
    "diagnosis that `gym rollout` prints, or run `gym report` on the stored run.",
)


class FinishedGroup(NamedTuple):
    """Holds a group that is ready to be stored, or to be counted as dropped."""

    packed: bytes | Drop
    summaries: list[Summary]
    """These have no `ended` time yet, because that must come from the service's clock."""
    totals: list[Totals]
    failures: list[Failure]
    """These count towards `max_failure_rate`."""
    has_turn_rewards: bool
    figures: GroupFigures
    outcome: GroupOutcome | None = None
    """Only a run that adapts to its results needs this."""


def finish_group(
    heading: GroupHeading, samples: Sequence[Sample], request: RunRequest
) -> FinishedGroup:
    """Set the group's advantages, decide whether it is dropped, and pack it if it is not."""
    prefix, samples = samples[0].prefix, samples[0].members or samples
    rollouts, tree = assemble_group(samples, request.sampling, heading.fields.get("shaping"))
    group = {**heading.fields, "rollouts": rollouts, **({"tree": tree} if tree else {})}
    if prefix and prefix.turns:
        group |= {"seed": prefix.seed, "prefix_turns": prefix.turns}
    failures = [rollout["failure"] for rollout in rollouts if rollout["failure"]]
    drop = None
    if too_long := [failure for failure in failures if failure["kind"] in TOO_LONG]:
        failures, drop = [], Drop("prompt_too_long", too_long[0]["message"])
    elif request.plan.drop_zero_variance and not can_teach(rollouts):
        unscored = failures and len(rollouts) - len(failures) < 2
        drop = Drop("failed", failures[-1]["message"]) if unscored else NO_VARIANCE
        drop = drop._replace(kept=dropped_groups.pack(group))
    rows = summaries(heading.number, group, None, kept=not drop)
    sums = reward_sums(group, rows, request.sampling.search.min_reward)
    return FinishedGroup(
        drop or group_packing.pack(group),
        rows,
        group_totals(heading.number, group, sums),
        failures,
        any(map(has_turn_rewards, rollouts)),
        group_figures(group, rows, sums, drop.reason if drop else None, heading.detail),
        outcome_of(group, prefix, request) if request.adaptive.adapts else None,
    )
