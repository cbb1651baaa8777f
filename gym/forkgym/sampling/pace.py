"""A limit on how often a run's rollouts call the model."""

from __future__ import annotations

import asyncio
import time


class Pace:
    def __init__(self, per_second: float) -> None:
        self._gap, self._next = 1 / per_second, 0.0

    async def wait(self) -> float:
        """Take the next free moment, and return how long that took."""
        now = time.monotonic()
        due = max(self._next, now)
        self._next = due + self._gap
        await asyncio.sleep(due - now)
        return time.monotonic() - now
