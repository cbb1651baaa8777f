"""Builds the status that the service reports for a live run."""

from __future__ import annotations

from itertools import islice

from forkgym.records import RunStatus
from forkgym.runs.run_state import RunState

SLOWEST_SHOWN = 5


def status_of(run_state: RunState, pause_reason: str | None) -> RunStatus:
    """Return the run's status. Its counts include only what would survive a crash."""
    run_state.catch_up_version()
    stored, live, write_error = run_state.stored, run_state.progress, run_state.write_error
    # Damage shows at once, since the write that records it may have to rebuild the store.
    status = run_state.metadata.status(stored, live.damaged, run_state.store.path, run_state.damage)
    begun = (a for a in run_state.open_attempts if a["number"] <= stored.attempts)
    status["slowest"] = list(islice((a for a in begun if not a["ended"]), SLOWEST_SHOWN))
    pause_reason = pause_reason or run_state.teacher_outage
    reason = write_error or pause_reason or run_state.idle_because
    if write_error and live.status in ("cancelled", "failed"):
        status["status"], status["error"] = live.status, live.error
    elif status["status"] == "running" and reason:
        status["status"], status["pause_reason"] = "paused", reason
    return status
