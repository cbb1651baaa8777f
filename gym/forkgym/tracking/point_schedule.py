"""Decides when a run's figures become a point, so that each point is made exactly once.

A run's `Tally` is part of its progress, and so is stored in the same transaction as the groups that
it counts. After a crash it has every stored group once, and no other. Each function returns a new
tally, because snapshots of the progress share the old one.

A group that is sampled again because its routed experts were lost is counted again, though not
under a version whose point has been made.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from forkgym.endings import StopReason
from forkgym.run_data.read_only_progress import ProgressView
from forkgym.run_data.tracker_tally import SECTIONS, Point, Tally
from forkgym.seeds import derive_seed
from forkgym.tracking import point_sums
from forkgym.tracking.group_figures import (
    ALL_FIGURES,
    REWARDS,
    WITH_TRANSCRIPT,
    GroupFigures,
    reward_name,
)
from forkgym.tracking.point_sums import safe_path, series_of

log = logging.getLogger("forkgym")

MAX_UNSAVED_POINTS = 500


def new_tally(progress: ProgressView, interval: int, transcript_interval: int) -> Tally:
    """Begin to track a run. A version that already has groups gets no point, as it lacks them."""
    finished = progress.started - len(progress.running)
    return {
        "interval": interval,
        "transcript_interval": transcript_interval,
        "groups": finished,
        "recent": {},
        "versions": {},
        "first_open_version": progress.version + 1 if finished else 0,
        "last_evaluated": -1,
        "points": 0,
        "unsaved": [],
    }


def detail_for(tally: Tally | None, index: int) -> int:
    """Say how much to measure of the group with this index in the task plan.

    One group in each block of `transcript_interval` gets a transcript. Its place varies, so that
    the samples do not all fall on the same task, or on one environment of a mix.
    """
    if tally is None:
        return REWARDS
    if size := tally["transcript_interval"]:
        block, place = divmod(index, size)
        if place == (block and derive_seed(block) % size):
            return WITH_TRANSCRIPT
    return ALL_FIGURES


def with_group(tally: Tally, figures: GroupFigures, index: int, progress: ProgressView) -> Tally:
    """Count a group that is still among the running ones.

    A group without tokens belongs to the version under which it started.
    """
    tally = tally.copy()
    tally["groups"] += 1
    tally["recent"] = point_sums.with_group(tally["recent"], figures)
    for part in figures.by_version or [figures]:
        version = progress.running[index] if part.version is None else part.version
        if version >= tally["first_open_version"]:
            added = point_sums.with_group(tally["versions"].get(str(version), {}), part)
            tally["versions"] = {**tally["versions"], str(version): added}
    if figures.transcript:
        name = f"{series_of(figures.env, figures.split, figures.kind)}/transcript"
        tally = _with_point(tally, "groups", tally["groups"], {}, {name: figures.transcript})
    return tally if tally["groups"] % tally["interval"] else _close_recent(tally, progress)


def with_complete_windows_closed(tally: Tally, progress: ProgressView) -> Tally:
    """Make a point of each version that can get no more groups, and of a stopped run's last groups.

    The current version of a cancelled or failed run gets a point too, but stays open, because
    resuming the run may add to it. It then gets another point, of all its groups.
    """
    is_running = progress.status == "running"
    first_open = min([progress.version, *(progress.running.values() if is_running else ())])
    is_over = progress.exhausted or progress.status == "done"
    for version in sorted(map(int, tally["versions"])):
        if version < first_open or is_over:
            tally = _with_version_point(tally, version)
            versions = {key: each for key, each in tally["versions"].items() if key != str(version)}
            tally = {**tally, "versions": versions, "first_open_version": version + 1}
        elif version == first_open and not is_running:
            tally = _with_version_point(tally, version)
    return tally if is_running else _close_recent(tally, progress)


def with_evaluations(tally: Tally, evaluations: Iterable[Mapping[str, Any]]) -> Tally:
    """Make a point of each new complete evaluation. They must come by rising version."""
    for evaluation in evaluations:
        if evaluation["status"] == "done" and evaluation["version"] > tally["last_evaluated"]:
            values = {
                f"{series_of(each['env'], each['split'])}/{safe_path(name)}": value
                for each in evaluation["summaries"]
                for name, value in _evaluation_values(each).items()
                if value is not None
            }
            tally = _with_point(tally, "evaluated_version", evaluation["version"], values)
            tally["last_evaluated"] = evaluation["version"]
    return tally


def without_saved(tally: Tally, last_saved: int) -> Tally:
    return {**tally, "unsaved": [p for p in tally["unsaved"] if p["number"] > last_saved]}


def _evaluation_values(summary: Mapping[str, Any]) -> dict[str, float | None]:
    """Name the figures of a summary in `gym report`'s form as a training run's are named."""
    rollouts = max(summary["rollouts"], 1)
    low, high = summary["reward_interval"] or (None, None)
    values = {"mean_reward": summary["reward"], "mean_reward_low": low, "mean_reward_high": high}
    values |= {"tasks": summary["tasks"], "rollouts": summary["rollouts"]}
    values |= {reward_name(key): mean for key, mean in summary["rewards"].items()}
    for name in ("pass_at", "majority_at"):
        values |= {f"{name}/{k}": each["value"] for k, each in summary[name].items()}
    for reason in StopReason:
        values[f"stop_reasons/{reason.value}"] = summary["stop_reasons"].get(reason, 0) / rollouts
    values["incidents/cut_off"] = summary["cut_off"] / rollouts
    values |= {f"lengths/{name}": each["mean"] for name, each in summary["lengths"].items()}
    metrics = summary["metrics"].items()
    return values | {f"metrics/{k}": each for k, each in metrics if isinstance(each, int | float)}


def _with_version_point(tally: Tally, version: int) -> Tally:
    """Make a point of a version's groups so far, unless the last one had them all."""
    sums = tally["versions"][str(version)]
    groups = sum(each["groups"] for each in sums.values())
    last = tally.get("last_version_point")
    if last and (last["version"], last["groups"]) == (version, groups):
        return tally
    revision = last["revision"] + 1 if last and last["version"] == version else 0
    values = point_sums.values_of(sums, tally["recent"])
    tally = _with_point(tally, "version", version, values, revision=revision)
    tally["last_version_point"] = {"version": version, "groups": groups, "revision": revision}
    return tally


def _close_recent(tally: Tally, progress: ProgressView) -> Tally:
    if not (values := point_sums.values_of(tally["recent"], {})):
        return tally
    values |= {"weight_version": progress.version, "retries": progress.retries}
    values["stale_groups"] = progress.dropped.get("stale", 0)
    for name, seconds in (progress.seconds or {}).items():
        if isinstance(seconds, float):
            values[f"run_seconds/{name}"] = seconds
    tally = _with_point(tally, "groups", tally["groups"], values)
    tally["recent"] = point_sums.emptied(tally["recent"])
    return tally


def _with_point(
    tally: Tally,
    axis: str,
    step: int,
    values: Mapping[str, float],
    texts: Mapping[str, str] | None = None,
    revision: int = 0,
) -> Tally:
    section, number, unsaved = SECTIONS[axis], tally["points"] + 1, tally["unsaved"]
    named = {f"{section}/{name}": float(value) for name, value in values.items()}
    point = Point(number=number, time=time.time(), axis=axis, step=step, values=named)
    if texts:
        point["texts"] = {f"{section}/{name}": text for name, text in texts.items()}
    if revision:
        point["revision"] = revision
    if len(unsaved) >= MAX_UNSAVED_POINTS:
        lost, *unsaved = unsaved
        log.warning(
            "Dropped the trackers' point at %s %d, because %d newer ones wait for the disk.",
            *(lost["axis"], lost["step"], MAX_UNSAVED_POINTS),
        )
    return {**tally, "points": number, "unsaved": [*unsaved, point]}
