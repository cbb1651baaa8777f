"""Decides whether a training run's current weight version is to be evaluated."""

from __future__ import annotations

from forkgym.runs.run_state import RunState


def is_due(run: RunState, version: int, last: int | None) -> bool:
    """Return whether to evaluate `version`, if `last` is the latest version that was.

    A run is done once it has sampled its last group, which is before the trainer has learnt from
    that group. So a run that is done goes on being evaluated until the trainer has caught up.
    """
    progress, every = run.progress, run.request.evaluation.eval_every
    if not every or progress.evaluations_ended or progress.status not in ("running", "done"):
        return False
    last = -1 if last is None else last  # This makes the first version due.
    reaches_multiple = version // every > last // every
    if progress.status == "running":
        return reaches_multiple
    is_behind = bool(progress.consumers) and run.unacknowledged(progress) > 0
    if not (delivery := run.request.delivery).groups_per_version:
        return reaches_multiple and is_behind
    final = progress.last_batch_version + 1  # This is the update after the last batch.
    if last < final:
        return reaches_multiple or version >= final
    # A cancellation releases batches early, so the trainer of a resumed run can be this far behind.
    return is_behind and last < version <= final + (delivery.max_staleness or 0)
