"""Checks that a run with `hold_weights` stores the tokens of one weight version alone.

These checks do not rely on updates having waited for the run. They read the tokens' own labels.
"""

from __future__ import annotations

from forkgym import group_packing
from forkgym.errors import Conflict
from forkgym.runs.finished_group import Drop, FinishedGroup
from forkgym.runs.run_state import RunState


def has_all_groups(run_state: RunState) -> bool:
    """Return whether a run that ends has nothing left to sample."""
    progress, total = run_state.progress, run_state.metadata.groups_total
    sampled_all = progress.started == total and not progress.running
    # With max_groups, a dropped group is replaced, so `total` groups may not be all.
    return progress.exhausted or (sampled_all and not run_state.request.plan.max_groups)


def needs_its_version(run_state: RunState) -> bool:
    """Return whether the run is held to the version in its progress, and has groups to sample."""
    is_bound = run_state.progress.model is not None
    return run_state.request.hold.hold_weights and is_bound and not has_all_groups(run_state)


def check_version(run_state: RunState, version: int) -> None:
    """Raise if the run needs another version than this one."""
    if needs_its_version(run_state) and version != run_state.progress.version:
        raise weights_changed(run_state, version)


def check_group(run_state: RunState, group: FinishedGroup) -> None:
    """Raise if a group of a held run has a token of another version, before it is stored."""
    if not run_state.request.hold.hold_weights:
        return
    versions = {row.version for row in group.summaries if row.version is not None}
    if not isinstance(group.packed, Drop):
        rollouts = group_packing.unframe(group.packed)[0]["group"]["rollouts"]
        sequences = (each for rollout in rollouts for each in rollout["sequences"])
        versions.update(span["version"] for each in sequences for span in each["policy_versions"])
    if others := versions - {run_state.progress.version}:
        raise weights_changed(run_state, max(others))


def weights_changed(run_state: RunState, version: int) -> Conflict:
    """Return the error for a held run whose model has moved on to `version`."""
    progress = run_state.progress
    cause = run_state.overtaken_because or "To sample the new version, start a new run."
    return Conflict(
        f"Run {run_state.id} samples only version {progress.version} of the weights, and version "
        f"{version} replaced that after {progress.released} of its "
        f"{run_state.metadata.groups_total} groups. {cause}",
        code="weights_changed",
    )
