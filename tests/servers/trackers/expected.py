"""What a tracker should show, computed from the stream's groups."""

from collections import defaultdict
from statistics import fmean


def mean_of(groups, value=lambda rollout: rollout["reward"]):
    """Each group weighs the same, and failed rollouts weigh nothing."""
    scored = ([value(r) for r in group["rollouts"] if not r["failure"]] for group in groups)
    return fmean(fmean(each) for each in scored if each)


def by_version(groups, figure=mean_of):
    """Each version gets, of every group, the scored rollouts whose oldest token it sampled."""
    versions = defaultdict(list)
    for group in groups:
        own = defaultdict(list)
        for rollout in (each for each in group["rollouts"] if not each["failure"]):
            spans = [v for s in rollout["sequences"] for v in s["policy_versions"]]
            own[min(span["version"] for span in spans)].append(rollout)
        for version, rollouts in own.items():
            versions[version].append({"rollouts": rollouts})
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
