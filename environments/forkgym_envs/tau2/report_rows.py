"""Computes the rows that tau2 adds to a report: the version of the tasks, and pass^k."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import comb
from statistics import fmean

from forkgym import Rewards


def report_rows(
    rewards: Mapping[str, Sequence[Rewards | None]], labels: Mapping[str, Mapping[str, str]]
) -> dict[str, float | str]:
    """Return each domain's rows. A failed rollout is no try."""
    tries: dict[str, list[list[bool]]] = defaultdict(list)
    versions: dict[str, set[str]] = defaultdict(set)
    for task, each in rewards.items():
        domain = task.partition("-")[0]
        tries[domain].append([one["reward/success"] == 1 for one in each if one is not None])
        versions[domain].add(labels.get(task, {}).get("version", "unknown"))
    rows: dict[str, float | str] = {}
    for domain, tasks in sorted(tries.items()):
        rows[f"{domain} tasks"] = "; ".join(sorted(versions[domain]))
        most = max(map(len, tasks))
        for k in range(1, most + 1):
            if k <= 4 or k.bit_count() == 1 or k == most:
                counted = [task for task in tasks if len(task) >= k]
                of = f" ({len(counted)} of {len(tasks)} tasks)" * (len(counted) < len(tasks))
                rows[f"{domain} pass^{k}{of}"] = fmean(_all_solved(k, task) for task in counted)
    return rows


def _all_solved(k: int, tries: Sequence[bool]) -> float:
    """Return the chance that k of the tries, drawn without replacement, are all solved."""
    return comb(sum(tries), k) / comb(len(tries), k)
