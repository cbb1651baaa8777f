"""Decides whether the event loop blocks while calls run on episodes' threads, and for how long.

Blocking pays for quick calls, because passing the GIL back and forth costs more than they do. If
calls prove slow, or sleep while the loop could work, the loop stops waiting for calls for a while.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

QUICK_SECONDS = 0.00015  # The loop waits this long for each call, and as long again to wake one.
SLEEP_SECONDS = 0.00003  # A call that is off the CPU for longer than this is not worth a wait.
LOST_SHARE = 0.02  # Waits for slow or sleeping calls take about this share of the loop's time.


class LoopWaitPolicy:
    """Remembers how one event loop's waits went."""

    def __init__(self) -> None:
        self._no_waits_until = self._slept = 0.0

    def seconds_to_wait(self, calls: int) -> float:
        """Return how long the loop may block for this many calls, which is 0 if it should not."""
        return 0.0 if time.monotonic() < self._no_waits_until else (calls + 1) * QUICK_SECONDS

    def measure(self, work: Callable[[], Any]) -> Any:
        """Run `work`, and note how long it was off the CPU. Reading that clock is a system call."""
        before = time.monotonic() - time.thread_time()
        try:
            return work()
        finally:
            self._slept = time.monotonic() - time.thread_time() - before

    def note_wait(self, seconds: float, *, sufficed: bool) -> None:
        """Learn from a wait of at most `seconds`, for calls of which one was measured."""
        if not sufficed or self._slept > SLEEP_SECONDS:
            self._no_waits_until = time.monotonic() + seconds / LOST_SHARE
