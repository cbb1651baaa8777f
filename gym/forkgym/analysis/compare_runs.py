"""Compares two runs on the tasks that both have scored."""

from __future__ import annotations

import math
import operator
from statistics import fmean
from typing import Any

from forkgym.analysis import statistics as estimates
from forkgym.analysis.report import Report
from forkgym.analysis.search_summary import note_on_search
from forkgym.analysis.task_means import TaskMeans
from forkgym.errors import BadRequest


def compare(baseline: Report, report: Report) -> list[dict[str, Any]]:
    """Return one comparison for each environment and split that the two runs share."""
    before, after = baseline.task_means(), report.task_means()
    shared = [key for key in after if key in before and _shared_tasks(before[key], after[key])]
    if not shared:
        had, has = (", ".join(" ".join(key) for key in side) for side in (before, after))
        raise BadRequest(
            f"The baseline ({had}) and this run ({has}) share no scored task. Compare runs of the "
            "same environment, split and tasks. Groups that began in the middle do not count."
        )
    return [
        {
            "env": key[0],
            "split": key[1],
            **_compare_tasks(before[key], after[key]),
            "search": report.searched(*key) or baseline.searched(*key),
            "began_differently": report.openings(*key).differing(baseline.openings(*key)),
            "versions": [
                {"version": version, **_change(before[key], means)}
                for version, means in _by_version(report, key, before[key])
            ],
            "baseline_versions": [
                {"version": version, **_change(means, after[key])}
                for version, means in _by_version(baseline, key, after[key])
            ],
        }
        for key in shared
    ]


def comparison_warnings(comparisons: list[dict[str, Any]]) -> list[str]:
    """Return warnings about comparisons that may mislead."""
    searched = (note_on_search(found["env"]) for found in comparisons if found["search"])
    return [*dict.fromkeys(searched)] + [
        f"In {found['env']} {found['split']}, {len(tasks)} tasks began with another observation "
        "than in the baseline, though with the same id and seed. Unless only the wording changed, "
        "this compares different problems: give both runs the same options and --data."
        for found in comparisons
        if (tasks := found["began_differently"])
    ]


def _by_version(
    side: Report, key: tuple[str, str], other: TaskMeans
) -> list[tuple[int | None, TaskMeans]]:
    """If a side mixes weight versions, return those that share a task with the other side."""
    versions = side.versions(*key)
    return [
        (version, versions.rewards[version])
        for version in (versions.in_order() if versions.is_mixed else ())
        if _shared_tasks(versions.rewards[version], other)
    ]


def _shared_tasks(before: TaskMeans, after: TaskMeans) -> list[dict[str, Any]]:
    """Return both mean rewards of each task that both sides have, with the worst change first."""
    rows = []
    for task in sorted(before.tasks & after.tasks):
        old, new = before.of(task), after.of(task)
        # Means of the same rewards may differ in their last bit.
        change = 0.0 if math.isclose(new, old) else new - old
        rows.append({"task_id": task, "baseline": old, "reward": new, "change": change})
    return sorted(rows, key=operator.itemgetter("change"))


def _change(before: TaskMeans, after: TaskMeans) -> dict[str, Any]:
    rows = _shared_tasks(before, after)
    changes = [row["change"] for row in rows]
    better, worse = sum(c > 0 for c in changes), sum(c < 0 for c in changes)
    low, high = min(before.low, after.low), max(before.high, after.high)
    return {
        "tasks": len(rows),
        **{name: fmean(row[name] for row in rows) for name in ("baseline", "reward", "change")},
        "change_interval": estimates.change_interval(changes, low, high, after.known_range),
        "better": better,
        "worse": worse,
        "same": len(rows) - better - worse,
        "sign_test_p": estimates.sign_test(better, worse),
    }


def _compare_tasks(before: TaskMeans, after: TaskMeans) -> dict[str, Any]:
    """Compare the mean rewards of the tasks that both runs have, task by task."""
    return {
        **_change(before, after),
        "only_in_baseline": sorted(before.tasks - after.tasks),
        "not_in_baseline": sorted(after.tasks - before.tasks),
        "by_task": _shared_tasks(before, after),
    }
