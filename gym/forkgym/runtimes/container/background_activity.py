"""Describes what a container's background processes are doing, and waits for that to change."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Activity:
    """An activity is the state of a container's background processes at one instant."""

    programs: frozenset[str] = frozenset()
    jobs: frozenset[int] = frozenset()
    """These are the pids of the processes that no other background process has started."""
    sockets: int = 0
    is_busy: bool = False
    cpu: float = 0.0
    """The container has used this much CPU time since its last command ended."""

    def is_reached_by(self, other: Activity) -> bool:
        is_alike = other.programs == self.programs and other.sockets >= self.sockets
        return is_alike and (not other.is_busy or (self.is_busy and other.cpu >= self.cpu))

    def __str__(self) -> str:
        programs = ", ".join(sorted(self.programs))
        return f"{programs} with {self.sockets} socket(s)" if programs else "nothing"


async def wait_for_activity(
    probe: Callable[[], Awaitable[Activity]],
    is_wanted: Callable[[Activity], bool],
    used_seconds: float,
    wall_seconds: float,
) -> Activity:
    """Return the first wanted activity, or the last one if nothing runs or the time is over.

    `used_seconds` bounds the processes' sleep and CPU time, so a busy machine does not use it up.
    """
    slept, deadline = 0.0, time.monotonic() + wall_seconds
    while not is_wanted(now := await probe()) and now.programs:
        if slept + now.cpu >= used_seconds or time.monotonic() >= deadline:
            break
        await asyncio.sleep(POLL_SECONDS)
        slept += 0 if now.is_busy else POLL_SECONDS
    return now
