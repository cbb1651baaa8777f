"""Defines what a run's progress holds for trackers, as plain JSON. `tracking/` computes it."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict


class Sums(TypedDict):
    """Holds the sums over the groups of one environment, split and kind."""

    groups: int
    rollouts: int
    means: dict[str, tuple[float | None, int]]
    """Each is a sum of groups' means, or None if that overflowed, and the number of groups."""
    counts: dict[str, int]
    dropped: dict[str, int]


Window = Mapping[str, Sums]
"""A window has the groups of one future point, by the start of their figures' names."""


class Point(TypedDict):
    """Holds the figures of one step on one axis. It never changes once it is made."""

    number: int
    """This counts the run's points from 1."""
    time: float
    axis: str
    """This is `version`, `groups` or `evaluated_version`."""
    step: int
    values: dict[str, float]
    texts: NotRequired[dict[str, str]]
    revision: NotRequired[int]
    """This counts the earlier points of the same version, which this one supersedes."""


SECTIONS = {"version": "by_version", "groups": "by_groups", "evaluated_version": "evaluation"}
"""The name of each figure begins with the section of its axis."""


class VersionPoint(TypedDict):
    """Says how many groups a version's point covered."""

    version: int
    groups: int
    revision: int


class Tally(TypedDict):
    """Holds the sums of a tracked run that are not a point yet."""

    interval: int
    transcript_interval: int
    groups: int
    """This counts the run's finished groups, dropped ones included."""
    recent: Window
    """This has the groups since the last point on the axis `groups`."""
    versions: Mapping[str, Window]
    """This has the groups of each weight version that may still get more."""
    first_open_version: int
    last_version_point: NotRequired[VersionPoint]
    last_evaluated: int
    points: int
    unsaved: list[Point]
    """These points may not be in the run's journal yet."""
