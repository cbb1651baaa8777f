"""Lists the runs that the page shows, from a live service or from a state folder."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from forkgym.run_data.evaluations import evaluations_of
from forkgym.run_data.metadata import RunMetadata
from forkgym.run_data.read_only_progress import ProgressView
from forkgym.storage.offline_reading import runs_with_statuses

if TYPE_CHECKING:
    from forkgym_servers.service import Service

NOTES = {
    "running": [
        "This is what was last stored. The run may be paused, or its service may have stopped; "
        "`gym serve` on this state folder resumes it."
    ]
}
EVALUATION_FIGURES = ("env", "split", "failed", "reward", "reward_interval", "pass_at")


@dataclass(frozen=True)
class CatalogRun:
    """This tells the page a run's status and where its data is stored."""

    state_dir: Path
    number: int
    """This is the run's number in the store of `state_dir`."""
    status: Mapping[str, Any]
    tokenizer: str | None = None
    """This is the fingerprint of the run's tokenizer."""


class Catalog(Protocol):
    """A catalog is one source of runs for the page."""

    async def runs(self, name: str | None = None) -> list[CatalogRun]:
        """Return all runs, oldest first, or only the run with this name and its evaluations."""
        ...


@dataclass(frozen=True)
class ServiceCatalog:
    """This catalog lists the runs of a live service."""

    service: Service

    async def runs(self, name: str | None = None) -> list[CatalogRun]:
        runs, folder = self.service.runs, self.service.settings.runtime.state_dir
        names = runs.states if name is None else [name]
        states = [runs.states[each] for each in names if each in runs.states]
        extra = _evaluations(name, ((s.metadata, s.stored) for s in runs.states.values()))
        return [
            CatalogRun(folder, s.number, {**runs.status(s.id), **extra}, s.progress.tokenizer)
            for s in states
        ]


@dataclass(frozen=True)
class StoreCatalog:
    """This catalog lists the runs in a state folder, which another process may be writing."""

    state_dir: Path
    only: Collection[str] | None = None

    async def runs(self, name: str | None = None) -> list[CatalogRun]:
        stored = await asyncio.to_thread(runs_with_statuses, self.state_dir)
        extra = _evaluations(name, ((run.metadata, run.progress) for run, _ in stored))
        return [
            CatalogRun(
                self.state_dir,
                run.number,
                {**status, **extra, "notes": NOTES.get(status["status"], [])},
                run.progress.tokenizer,
            )
            for run, status in stored
            if self.only is None
            or status["run_id"] in self.only
            or run.metadata.evaluation_of in self.only
            if name in (None, status["run_id"])
        ]


def _evaluations(
    name: str | None, runs: Iterable[tuple[RunMetadata, ProgressView]]
) -> dict[str, Any]:
    """Return the field `evaluations` of the named run, with only the figures that are shown."""
    if name is None:
        return {}
    evaluations = evaluations_of(name, runs)
    for evaluation in evaluations:
        evaluation["summaries"] = [
            {key: summary.get(key) for key in EVALUATION_FIGURES}
            for summary in evaluation["summaries"]
        ]
    return {"evaluations": evaluations}
