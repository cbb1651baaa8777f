"""A rollout's clock, which stands still while the rollout waits for the service."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar

_running: ContextVar[tuple[Clock, asyncio.Timeout] | None] = ContextVar("clock", default=None)


class Clock:
    def __init__(self) -> None:
        self.waited = 0.0

    def now(self) -> float:
        return asyncio.get_running_loop().time() - self.waited

    @contextlib.asynccontextmanager
    async def timeout_at(self, when: float) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout_at`, but whatever runs `off_the_clock` puts it off."""
        async with asyncio.timeout_at(when + self.waited) as timeout:
            token = _running.set((self, timeout))
            try:
                yield timeout
            finally:
                _running.reset(token)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Stop the caller's clock, if it has one. What waits in here needs a deadline of its own."""
    running = _running.get()
    if running is None or running[1].expired() or (when := running[1].when()) is None:
        yield
        return
    clock, timeout = running
    now = asyncio.get_running_loop().time
    began = now()
    timeout.reschedule(None)
    try:
        yield
    finally:
        waited = now() - began
        clock.waited += waited
        timeout.reschedule(when + waited)
