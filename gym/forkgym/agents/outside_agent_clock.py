"""Measures the time that an outside agent spends by itself, apart from waiting for the service."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator


class AgentClock:
    """Runs only while the agent has no model call and no step in flight."""

    def __init__(self) -> None:
        self._waits, self._earlier, self._since = 0, 0.0, time.monotonic()

    @property
    def is_running(self) -> bool:
        return not self._waits

    @property
    def silence(self) -> float:
        """The seconds since the service last worked for the agent."""
        return 0.0 if self._waits else time.monotonic() - self._since

    @property
    def seconds(self) -> float:
        return self._earlier + self.silence

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._earlier = self.seconds
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._since = time.monotonic()
