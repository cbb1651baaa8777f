"""Divides a run's wall time by what it was doing, and counts how long its engines were idle."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal

from forkgym.engines.replica_pool import ReplicaPool
from forkgym.records import RunSeconds

Activity = Literal["sampling", "trainer", "teacher", "other"]

SAVE_SECONDS = 10.0  # A crash loses at most this much of the count.


class RunClock:
    """Times one stretch of a run, from a start or a resume. It adds to the `earlier` stretches.

    `engine` is the run's model. Only a pool of replicas can tell when its engines were in use.
    `evaluating` returns how long the trainer's updates have waited for evaluations so far.
    """

    def __init__(
        self,
        earlier: RunSeconds | None,
        engine: object,
        evaluating: Callable[[], float],
        *,
        is_new: bool,
    ) -> None:
        self.activity: Activity = "other"
        self._evaluating = evaluating
        self._pool = engine if isinstance(engine, ReplicaPool) else None
        self._seconds: RunSeconds = earlier or {
            "sampling": 0.0,
            "trainer": 0.0,
            "evaluations": 0.0,
            "other": 0.0,
            "engines_idle": 0.0 if self._pool else None,
            "complete": is_new,
        }
        self._last = self._readings()

    def advance(self) -> RunSeconds:
        """Give the time since the last call to the current activity, and return the new totals."""
        before, self._last = self._last, self._readings()
        passed, evaluating, held, busy = (
            now - then for now, then in zip(self._last, before, strict=True)
        )
        seconds = self._seconds = self._seconds.copy()
        held = min(max(held, 0.0), passed)  # While the weights change, even begun rollouts wait.
        evaluating = min(evaluating, passed - held) if self.activity == "trainer" else 0.0
        seconds["trainer"] += held
        seconds["evaluations"] += evaluating
        seconds[self.activity] = seconds.get(self.activity, 0.0) + passed - held - evaluating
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
