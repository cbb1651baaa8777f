"""Explains why a reader gets no group, in the cases where waiting alone will not bring one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from forkgym.engines.protocol import TrainerWanted
from forkgym.errors import Conflict
from forkgym.runs.run_state import RunState

# A reader cannot be given an error instead. The service cannot tell a dead trainer's pause from a
# live one's, which may last for a whole training step while the trainer's reader prefetches.
AFTER_TRAINER_RESTART = (
    "If the trainer has restarted since, this wait will not end by itself: repeat any unfinished "
    "update, and resume or wake the engines."
)


@dataclass(frozen=True)
class StallReasons:
    """Explains one run's stalls. `model_wants` returns what the model needs from the trainer."""

    run_state: RunState
    model_wants: Callable[[], TrainerWanted | None]

    def reason(self) -> str | None:
        """Return what the run waits for, or None if it is simply sampling."""
        if wanted := self._needed_from_trainer():
            return wanted.message if wanted.code else f"{wanted.message} {AFTER_TRAINER_RESTART}"
        if outage := self.run_state.teacher_outage:
            return outage
        return self.run_state.idle_because

    def deadlock(self, after: int) -> Conflict | None:
        """Return the error for a reader at seq `after` that would wait for ever, if it would.

        A run with no group in progress is not deadlocked. It waits for the trainer's next update,
        which may repair the model.
        """
        progress, wanted = self.run_state.progress, self._needed_from_trainer()
        if not (wanted and wanted.code and progress.running) or after < progress.released:
            return None
        return Conflict(
            f"Run {self.run_state.id} cannot go on until the trainer acts. {wanted.message} Then "
            "read the run again.",
            code=wanted.code,
        )

    def _needed_from_trainer(self) -> TrainerWanted | None:
        uses_model = (
            self.run_state.request.plan.policy == "model"
            and self.run_state.progress.status == "running"
        )
        return self.model_wants() if uses_model else None
