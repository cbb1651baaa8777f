"""What a tracker should show, computed from the stream's groups."""

from collections import defaultdict
from statistics import fmean


def mean_of(groups, value=lambda rollout: rollout["reward"]):
    """Each group weighs the same, and failed rollouts weigh nothing."""
    scored = ([value(r) for r in group["rollouts"] if not r["failure"]] for group in groups)
    return fmean(fmean(each) for each in scored if each)


def by_version(groups, figure=mean_of):
    versions = defaultdict(list)
    for group in groups:
        sequences = [s for r in group["rollouts"] if not r["failure"] for s in r["sequences"]]
        versions[min(v["version"] for s in sequences for v in s["policy_versions"])].append(group)
    return [(version, figure(versions[version])) for version in sorted(versions)]


def series_of(rows):
    """Turn W&B's rows into a list of (step, value) for each figure."""
    axes = {"by_version": "version", "by_groups": "groups", "evaluation": "evaluated_version"}
    series = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if axis := "/" in name and axes.get(name.partition("/")[0]):
                series[name].append((row[axis], value))
    return dict(series)


def rounded(points):
    """TensorBoard keeps 32 bits."""
    return [(step, round(value, 5)) for step, value in points]
