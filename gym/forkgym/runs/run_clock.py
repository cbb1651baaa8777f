"""Divides a run's wall time by what it was doing, and counts how long its engines were idle."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

from forkgym.engines.replica_pool import ReplicaPool
from forkgym.records import RunSeconds
from forkgym.runs import staleness
from forkgym.runs.run_state import RunState

Activity = Literal["sampling", "trainer", "teacher", "other"]

SAVE_SECONDS = 10.0  # A crash loses at most this much of the count.


class RunClock:
    """Times one stretch of a run, from a start or a resume. It adds to the earlier stretches.

    `engine` is the run's model. Only a pool of replicas can tell when its engines were in use.
    `evaluating` returns how long the trainer's updates have waited for evaluations so far.
    """

    _seconds: RunSeconds
    _last: tuple[float, float, float, float]
    _save_timer: asyncio.TimerHandle

    def __init__(self, run: RunState, engine: object, evaluating: Callable[[], float]) -> None:
        self._run, self._evaluating = run, evaluating
        self._pool = engine if isinstance(engine, ReplicaPool) else None
        self._activity: Activity = "other"
        self._groups_at_teacher, self._teacher_is_full = 0, False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Add the time of the block, in which a scheduler runs, to the progress's `seconds`."""
        run = self._run
        self._seconds = run.progress.seconds or {
            "sampling": 0.0,
            "trainer": 0.0,
            "evaluations": 0.0,
            "other": 0.0,
            "engines_idle": 0.0 if self._pool else None,
            "complete": not run.progress.attempts,
        }
        self._last = self._readings()
        run.record_seconds(self._advance())
        run.begin_sampling(self._note_activity)
        self._save_later()
        try:
            yield
        finally:
            self._save_timer.cancel()
            run.end_sampling()
            run.record_seconds(self._advance(), save=True)

    def note_teacher_queue(self, groups: int, *, is_full: bool) -> None:
        """Record how many groups await the teacher, and whether no new group starts for that.

        Call this only inside `running`.
        """
        self._groups_at_teacher, self._teacher_is_full = groups, is_full
        self._note_activity()

    def _note_activity(self) -> None:
        """Close the count of the current activity if the run has begun to do something else."""
        run, progress = self._run, self._run.progress
        activity: Activity = "other"
        if self._teacher_is_full or 0 < self._groups_at_teacher == len(progress.running):
            activity = "teacher"
        elif progress.running or run.open_attempts:
            activity = "sampling"
        elif progress.held or staleness.reason_to_wait(
            progress, run.request.delivery, run.unacknowledged(progress)
        ):
            activity = "trainer"
        if activity != self._activity:
            run.record_seconds(self._advance())
            self._activity = activity

    def _save_later(self) -> None:
        self._save_timer = asyncio.get_running_loop().call_later(SAVE_SECONDS, self._save)

    def _save(self) -> None:
        self._save_later()
        self._run.record_seconds(self._advance(), save=True)

    def _advance(self) -> RunSeconds:
        """Give the time since the last call to the current activity, and return the new totals."""
        before, self._last = self._last, self._readings()
        passed, evaluating, held, busy = (
            now - then for now, then in zip(self._last, before, strict=True)
        )
        seconds = self._seconds = self._seconds.copy()
        held = min(max(held, 0.0), passed)  # While the weights change, even begun rollouts wait.
        evaluating = min(evaluating, passed - held) if self._activity == "trainer" else 0.0
        seconds["trainer"] += held
        seconds["evaluations"] += evaluating
        seconds[self._activity] = seconds.get(self._activity, 0.0) + passed - held - evaluating
        if (idle := seconds["engines_idle"]) is not None and self._pool:
            # A cluster's workers tell of their calls a little late, which then lowers the total.
            seconds["engines_idle"] = max(idle + passed - busy, 0.0)
        return seconds

    def _readings(self) -> tuple[float, float, float, float]:
        """Return the time, and the seconds of evaluating, of holds and of a replica's use."""
        if not (pool := self._pool):
            return time.monotonic(), self._evaluating(), 0.0, 0.0
        busy = sum(replica.busy.seconds() for replica in pool.replicas) / len(pool.replicas)
        return time.monotonic(), self._evaluating(), pool.held.seconds(), busy
