"""Defines the result of an evaluation, and reads it from the run that sampled the evaluation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from forkgym.run_data.evaluation_figures import EvaluationFigures

if TYPE_CHECKING:  # The clients import this module, and need none of the settings.
    from forkgym.run_data.metadata import RunMetadata
    from forkgym.run_data.read_only_progress import ProgressView


class Evaluation(EvaluationFigures):
    """Describes the evaluation of one weight version of a training run."""

    run_id: str
    """Each evaluation is a run of its own, which has its rollouts."""
    evaluation_of: str
    version: int
    status: str
    """This is running, done, failed or cancelled."""
    error: str | None
    warning: str | None
    """This says why an evaluation that is done may not be of one version alone."""
    created: float
    ended: float | None
    trainer_waited: float
    """The trainer's requests have waited this many seconds for the evaluation."""
    groups_total: int | None
    groups_done: int
    dropped: dict[str, int]


def evaluation_from(metadata: RunMetadata, progress: ProgressView) -> Evaluation:
    """Describe the evaluation that a run samples."""
    figures = progress.figures if progress.status == "done" else None
    return {
        "run_id": metadata.run_id,
        "evaluation_of": str(metadata.evaluation_of),
        "version": metadata.evaluates_version,
        "status": progress.status,
        "error": progress.error,
        "warning": progress.warning if figures else None,
        "created": metadata.created,
        "ended": progress.ended,
        "trainer_waited": progress.trainer_waited,
        "groups_total": metadata.groups_total,
        "groups_done": progress.released,
        "dropped": dict(progress.dropped),
        "sampled_versions": figures["sampled_versions"] if figures else [],
        "summaries": figures["summaries"] if figures else [],
    }


def evaluations_of(
    run_id: str, runs: Iterable[tuple[RunMetadata, ProgressView]]
) -> list[Evaluation]:
    """Return those of `runs` that evaluate the run `run_id`, by rising version."""
    found = (evaluation_from(*run) for run in runs if run[0].evaluation_of == run_id)
    return sorted(found, key=lambda evaluation: evaluation["version"])
