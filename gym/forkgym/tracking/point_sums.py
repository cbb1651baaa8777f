"""Adds groups up into the values of one point of a run's charts.

A window is plain JSON, and is replaced instead of changed, since it is part of a run's progress.
"""

from __future__ import annotations

import math
import re
import zlib

from forkgym.run_data.tracker_tally import Sums, Window
from forkgym.tracking.group_figures import TRUE_START, GroupFigures

MAX_NAMES = 200
"""An environment can invent names of failures and rewards, and each write stores them all."""
NO_SUMS = Sums(groups=0, rollouts=0, means={}, counts={}, dropped={})


def with_group(window: Window, figures: GroupFigures) -> Window:
    series = series_of(figures.env, figures.split, figures.kind)
    old = window.get(series, NO_SUMS)
    means, counts, dropped = dict(old["means"]), dict(old["counts"]), dict(old["dropped"])
    for name, mean in figures.means.items():
        if name in means or len(means) < MAX_NAMES:
            total, groups = means.get(name, (0.0, 0))
            is_finite = total is not None and math.isfinite(total := total + mean)
            means[name] = total if is_finite else None, groups + 1
    for name, count in figures.counts.items():
        if name in counts or len(counts) < MAX_NAMES:
            counts[name] = counts.get(name, 0) + count
    if figures.dropped:
        dropped[figures.dropped] = dropped.get(figures.dropped, 0) + 1
    groups, rollouts = old["groups"] + 1, old["rollouts"] + figures.rollouts
    sums = Sums(groups=groups, rollouts=rollouts, means=means, counts=counts, dropped=dropped)
    return {**window, series: sums}


def emptied(window: Window) -> Window:
    """Return a window without groups that reports 0 for each event that `window` has seen.

    Otherwise a chart of a rare failure would have only the points at which it occurred.
    """
    return {
        series: {
            **NO_SUMS,
            "counts": dict.fromkeys(sums["counts"], 0),
            "dropped": dict.fromkeys(sums["dropped"], 0),
        }
        for series, sums in window.items()
    }


def values_of(window: Window, seen: Window) -> dict[str, float]:
    """Return the window's figures. An event that only `seen` names gets a 0."""
    values: dict[str, float] = {}
    for series, sums in window.items():
        if not (groups := sums["groups"]):
            continue
        before = seen.get(series, NO_SUMS)
        counts = dict.fromkeys(before["counts"], 0) | sums["counts"]
        dropped = dict.fromkeys(before["dropped"], 0) | sums["dropped"]
        own: dict[str, float] = {"groups": groups, "rollouts": sums["rollouts"]}
        own |= {name: s / n for name, (s, n) in sums["means"].items() if s is not None}
        if "turn_rewards" in own:  # A group in which no turn earned a reward counts as 0.
            own["turn_rewards"] *= sums["means"]["turn_rewards"][1] / sums["means"]["pass_rate"][1]
        own |= {name: count / max(sums["rollouts"], 1) for name, count in counts.items()}
        if "masked" in counts:  # Only a scored rollout can be masked.
            scored = sums["rollouts"] - counts.get("stop_reasons/failed", 0)
            own["masked"] = counts["masked"] / max(scored, 1)
        own |= {f"dropped/{reason}": count / groups for reason, count in dropped.items()}
        values |= {f"{series}/{safe_path(name)}": value for name, value in own.items()}
    return values


def series_of(env: str, split: str, kind: str = TRUE_START) -> str:
    return "/".join(map(safe_name, (env, split) if kind == TRUE_START else (env, split, kind)))


def safe_path(name: str) -> str:
    return "/".join(map(safe_name, name.split("/", 2)))


def safe_name(name: str) -> str:
    """Return a name that every tracker accepts, and that cannot leave a folder.

    A changed name gets a hash, so that two names stay two.

    >>> safe_name("test_normal"), safe_name("../x"), safe_name(".._x")
    ('test_normal', '___x-1fb8ad98', '___x-3087d46e')
    """
    safe = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
    return name if safe == name != "" else f"{safe}-{zlib.crc32(name.encode()):08x}"
