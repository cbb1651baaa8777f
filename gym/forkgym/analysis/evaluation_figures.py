"""Computes the figures that are stored with a finished evaluation."""

from __future__ import annotations

from collections.abc import Iterable

import orjson

from forkgym.analysis.report import Report
from forkgym.records import Group
from forkgym.run_data.evaluation_figures import EvaluationFigures

# A service keeps every evaluation's figures in memory, so those that list tasks are left out.
KEPT = (
    *("env", "split", "tasks", "rollouts", "failed", "reward", "reward_interval", "rewards"),
    *("pass_at", "majority_at", "stop_reasons", "cut_off", "total_sampled_tokens", "lengths"),
    "metrics",
)


def evaluation_figures(groups: Iterable[Group]) -> EvaluationFigures:
    """Summarize the groups as `gym report` does, and list the versions of their tokens."""
    report, versions = Report(), set[int]()
    for group in groups:
        report.add(group)
        sequences = (each for rollout in group["rollouts"] for each in rollout["sequences"])
        versions.update(span["version"] for each in sequences for span in each["policy_versions"])
    summaries = [{key: summary[key] for key in KEPT} for summary in report.summaries()]
    summaries.sort(key=lambda summary: (summary["env"], summary["split"]))
    # An environment's own metrics may hold NumPy's numbers, and the store takes only JSON.
    dumped = orjson.dumps(summaries, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    return {"sampled_versions": sorted(versions), "summaries": orjson.loads(dumped)}
