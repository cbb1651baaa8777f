"""Fails a run whose rollouts keep failing, or whose groups are all dropped."""

from __future__ import annotations

from collections.abc import Sequence

from forkgym.episode import Failure
from forkgym.errors import GymError
from forkgym.run_data.read_only_progress import ProgressView
from forkgym.run_data.settings import PlanSettings
from forkgym.runs.distillation import TEACHER_ERROR

BLOCK_SIZE = 64
MAX_DROPS_IN_A_ROW = 1024


class FailureLimits:
    """Applies `max_failure_rate`, and a limit on the groups that are dropped in a row.

    Failures are counted in blocks of groups that *started* together. A failed rollout ends sooner
    than a real one, so a few broken tasks would fill a block of the groups that *finish* first.
    """

    def __init__(self, plan: PlanSettings, epoch_size: int) -> None:
        self._plan = plan
        # Each block has its number of finished groups, and the sum of their failed shares.
        self._blocks: dict[int, tuple[int, float]] = {}
        self._drops_in_a_row, self._max_drops = 0, max(epoch_size, MAX_DROPS_IN_A_ROW)
        self._last_drop_reason = ""

    def check_group(
        self, index: int, size: int, failures: Sequence[Failure], dropped_because: str | None
    ) -> None:
        """Count a finished group of `size` rollouts. Raise `GymError` if the run should stop."""
        seen, failed = self._blocks.pop(index // BLOCK_SIZE, (0, 0.0))
        seen, failed = seen + 1, failed + len(failures) / size  # Searches differ in size.
        if seen < BLOCK_SIZE:
            self._blocks[index // BLOCK_SIZE] = seen, failed
        if failures and round(failed, 9) > self._plan.max_failure_rate * BLOCK_SIZE:
            raise GymError(
                f"Rollouts keep failing: {failed * size:.0f} of {BLOCK_SIZE * size} in a row, "
                f"which is more than max_failure_rate. The last cause: {failures[-1]['message']}"
            )
        self._drops_in_a_row = self._drops_in_a_row + 1 if dropped_because else 0
        self._last_drop_reason = dropped_because or self._last_drop_reason
        if self._drops_in_a_row >= self._max_drops and not self._plan.epochs:
            raise GymError(
                f"{self._max_drops} groups in a row were dropped. {self._last_drop_reason}"
            )

    def check_at_end(self, progress: ProgressView) -> None:
        """Raise `GymError` if a finished run stored no group, or too many failed rollouts."""
        if not progress.rollouts_done:
            raise GymError(f"Every group was dropped. {self._last_drop_reason}".strip())
        unscored = progress.dropped.get(TEACHER_ERROR, 0)
        if unscored > self._plan.max_failure_rate * (groups := unscored + progress.released):
            raise GymError(
                f"The teacher could not score {unscored} of {groups} groups. The service's log has "
                "the causes."
            )
        failed, done = progress.rollouts_failed, progress.rollouts_done
        if failed == done or failed > self._plan.max_failure_rate * done:
            cause = (progress.failures[-1]["failure"] or {}).get("message")
            raise GymError(f"{failed} of {done} rollouts failed. The last cause: {cause}")
