"""Defines what forkgym needs of an experiment tracker."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from forkgym.run_data.tracker_tally import Point


class TrackedRun(NamedTuple):
    """Says all that a tracker is told of a run, besides its points."""

    id: str
    name: str
    """This has only letters, digits, `_` and `-`, and includes the id."""
    settings: Mapping[str, Any]
    sends_transcripts: bool = True
    """If not, the texts of its points are replaced before the tracker gets them."""


class Tracker(Protocol):
    """Writes one run to one tracker.

    An instance lives in the tracker's own process, so it may block. After an error, the process is
    replaced, and a new instance continues the run. The service imports the class too, so the
    tracker's library must be imported only inside methods.
    """

    library: ClassVar[str]
    """This is the module to import. The extra that installs it has the same name."""
    held: int
    """This is the number of points that the tracker had when the run was opened."""

    def __init__(self, target: str, run: TrackedRun) -> None:
        """Create the run in the tracker, or open it if it is there."""
        ...

    @staticmethod
    def checked_target(target: str) -> str:
        """Return the target with any path made absolute, or raise `ValueError` with a fix."""
        ...

    @staticmethod
    def local_folder(target: str) -> Path | None:
        """Return the folder that a checked target names, which must be writable at the start."""
        ...

    @staticmethod
    def environment(variables: Mapping[str, str]) -> dict[str, str]:
        """Return the variables of the tracker's process, with the library's own reporting off."""
        ...

    def write(self, position: int, point: Point) -> str | None:
        """Write the point that has `position` before it. Say what was dropped, if anything."""
        ...

    def close(self, status: str) -> None:
        """Return once all is delivered. A run's `status` is `running` if the service stops."""
        ...
