"""Keeps two values in the JSON report of data from forkgym 0.1.0 as that release gave them.

Programs may compare a stored run's report with an earlier one, so its values never change. That
release let an interval leave the reward's range, and named AppWorld in the note on any search.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from forkgym.analysis.search_summary import note_on_search
from forkgym.analysis.statistics import Interval, t_quantile


def is_from_first_release(rollout: Mapping[str, Any]) -> bool:
    return "has_tokens" in rollout and "turns" not in rollout


def as_released(summary: dict[str, Any], means: Sequence[float], is_binary: bool) -> dict[str, Any]:
    """Return the summary with the release's values, and with today's under `corrected`."""
    released: dict[str, Any] = {}
    if search := summary["search"]:
        released["search"] = search | {"note": note_on_search("appworld")}
    if search or not is_binary:
        released["reward_interval"] = _students_interval(means)
    corrected = {key: summary[key] for key, value in released.items() if summary[key] != value}
    return summary | released | ({"corrected": corrected} if corrected else {})


def _students_interval(values: Sequence[float]) -> Interval:
    if len(set(values)) < 2:
        return None
    half = t_quantile(len(values) - 1) * stdev(values) / len(values) ** 0.5
    return [fmean(values) - half, fmean(values) + half]
