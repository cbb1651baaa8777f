"""Takes one attempt at each task from saved groups, and refuses what would be a false score."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from forkgym.analysis.saved_groups import Saved, SavedGroups
from forkgym.errors import BadRequest
from forkgym.sampling.search.delivered_tree import is_search

SHOWN = 5


class Attempt(NamedTuple):
    """Holds a scored rollout without its tokens, and the seed of its episode."""

    seed: int
    rollout: Saved
    sampled: bool


class SingleAttempts:
    """Reads the groups of one environment and split, which one policy played without forking.

    A failed rollout is not an attempt, so another source may make up for it.
    """

    def __init__(self, groups: SavedGroups) -> None:
        self.by_task: dict[str, Attempt] = {}
        self.failed: set[str] = set()
        self.run_ids: set[str] = set()
        self._places: set[tuple[str, str]] = set()
        self._versions: set[int] = set()
        if len(models := {str(run["model"]) for run in groups.runs.values()}) > 1:
            raise BadRequest(
                f"These runs are of several models ({some(models)}), and a submission is of one. "
                "Export each model's runs separately."
            )
        for group in groups:
            self._add(group)
        ((self.env, self.split),) = self._places
        self.failed -= self.by_task.keys()
        if len(self._versions) > 1:
            raise BadRequest(
                f"These rollouts were sampled by {len(self._versions)} versions of the weights, "
                f"from {min(self._versions)} to {max(self._versions)}, so their score is of no one "
                "model. Sample them again while no trainer updates the weights."
            )
        if not self.by_task:
            raise BadRequest("No rollout was scored. See `gym report` for the cause.")

    def _add(self, group: Saved) -> None:
        task_id = group["task_id"]
        if group.get("prefix_turns"):
            raise BadRequest(
                f"The group of task {task_id!r} was given its first turns, so its score is not the "
                "model's own. Sample again without --start-from."
            )
        if _was_forked(group):
            raise BadRequest(
                f"A search forked the episodes of task {task_id!r}. The score of an agent that can "
                "go back to an earlier state must not be compared with others. Sample again with "
                "--sampler linear."
            )
        self._places.add((group["env"], group["split"]))
        if len(self._places) > 1:
            raise BadRequest(
                "A submission is of one environment and split, and these groups are of "
                f"{some(' '.join(place) for place in self._places)}. Export each separately."
            )
        if "seed" not in group:
            raise BadRequest(
                f"The group of task {task_id!r} has no seed. Add its episodes' `seed`."
            )
        if run_id := group.get("run_id"):
            self.run_ids.add(run_id)
        for rollout in group["rollouts"]:
            if rollout["failure"]:
                self.failed.add(task_id)
                continue
            if task_id in self.by_task:
                raise BadRequest(
                    f"Task {task_id!r} has several scored rollouts, and a submission has one "
                    "attempt at each task. Sample with --group-size 1 and --epochs 1, and give "
                    "sources that share no scored task."
                )
            sequences = rollout["sequences"]
            spans = (span for each in sequences for span in each.get("policy_versions", ()))
            self._versions.update(span["version"] for span in spans)
            kept = rollout | {"sequences": []}
            self.by_task[task_id] = Attempt(group["seed"], kept, bool(sequences))


def _was_forked(group: Saved) -> bool:
    """Threads make a tree without forking the environment. Only a search gives tokens weights."""
    sequences = (each for rollout in group["rollouts"] for each in rollout["sequences"])
    return is_search(group) or any("weights" in each for each in sequences)


def some(names: Iterable[str]) -> str:
    """List the first few names in order.

    >>> some("gfedcba")
    'a, b, c, d, e, ...'
    """
    ordered = sorted(names)
    return ", ".join(ordered[:SHOWN] + ["..."] * (len(ordered) > SHOWN))


def counted(task_ids: Collection[str]) -> str:
    """Say how many tasks there are, and name the first few.

    >>> counted(["b", "a"])
    '2 tasks (a, b)'
    """
    return f"{len(task_ids)} task{'s' * (len(task_ids) != 1)} ({some(task_ids)})"
