"""Provides a rollout's deadline, which pauses while the rollout waits for the service."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_running: ContextVar[RolloutDeadline | None] = ContextVar("clock", default=None)


class RolloutDeadline:
    """Acts like `asyncio.timeout`, but does not count time spent in `off_the_clock`.

    Tasks that the block starts share the clock.
    """

    def __init__(self, seconds: float) -> None:
        self._now = asyncio.get_running_loop().time
        self._began, self._seconds = self._now(), seconds
        self._timeout = asyncio.timeout_at(self._began + seconds)
        self._has_ended, self._paused_at, self._waiting = False, 0.0, 0

    @property
    def elapsed(self) -> float:
        return self._now() - self._began

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._token = _running.set(self)

    async def __aexit__(self, *error: Any) -> None:
        self._has_ended = True
        _running.reset(self._token)
        await self._timeout.__aexit__(*error)

    def _pause(self) -> None:
        self._waiting += 1
        if self._waiting == 1:
            self._paused_at = self._now()
            self._reschedule(None)

    def _resume(self) -> None:
        self._waiting -= 1
        if not self._waiting:
            self._began += self._now() - self._paused_at
            self._reschedule(self._began + self._seconds)

    def _reschedule(self, when: float | None) -> None:
        if not (self._has_ended or self._timeout.expired()):
            self._timeout.reschedule(when)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Pause the caller's deadline, if it has one. A wait inside needs a separate deadline."""
    if clock := _running.get():
        clock._pause()
    try:
        yield
    finally:
        if clock:
            clock._resume()
