"""Diagnoses some of a run's groups, such as its latest or dropped ones, and gives no scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from forkgym.analysis.report import Report

CAUSES = ("zero_rewards", "failure_causes")


def diagnose(groups: Iterable[Mapping[str, Any]], min_reward: float | None) -> dict[str, Any]:
    """Return the number of `groups`, and `summaries` that have only the keys of the diagnosis."""
    report, count = Report(min_reward, [1], diagnose=True), 0
    for group in groups:
        report.add(group)
        count += 1
    return {"groups": count, "summaries": [*map(_without_scores, report.summaries())]}


def _without_scores(summary: dict[str, Any]) -> dict[str, Any]:
    middle = summary["from_middle"]
    return {
        **{key: summary[key] for key in ("env", "split", "time", *CAUSES)},
        "from_middle": middle and {key: middle[key] for key in CAUSES},
    }
