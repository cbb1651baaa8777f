"""Describes what a container's background processes are doing, and waits for them to settle."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from forkgym.runtimes.container.launcher.messages import Message
from forkgym.runtimes.time_limits import procfs

POLL_SECONDS = 0.02
# A new job gets this long to start. One that computes for longer is not starting, but working.
SETTLING_CPU_SECONDS, SETTLING_WALL_SECONDS = 2, 60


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


class BackgroundWatch:
    """Follows the background processes below the pid `init`, to which `ask` sends a request."""

    def __init__(self, init: int, ask: Callable[[Message], Awaitable[Message]], cpu: float) -> None:
        self._init, self._ask = init, ask
        self.idle_cpu: float | None = cpu
        """This is the container's CPU time so far, if nothing is running."""
        self.cpu_after_command = cpu
        self._settled_jobs: frozenset[int] = frozenset()

    async def settled(self) -> Activity:
        """Wait until new jobs sleep, so that the machine's load cannot decide if a server is up."""
        now = await self.wait_for(
            lambda now: not now.is_busy or now.jobs <= self._settled_jobs,
            SETTLING_CPU_SECONDS,
            SETTLING_WALL_SECONDS,
        )
        self._settled_jobs = now.jobs
        return now

    async def wait_for(
        self,
        is_wanted: Callable[[Activity], bool],
        used_seconds: float,
        wall_seconds: float,
    ) -> Activity:
        """Return the first wanted activity, or the last one if nothing runs or the time is over.

        `used_seconds` bounds the processes' sleep and CPU time, which a busy machine cannot use up.
        """
        slept, deadline = 0.0, time.monotonic() + wall_seconds
        while not is_wanted(now := await self._activity()) and now.programs:
            if slept + now.cpu >= used_seconds or time.monotonic() >= deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
            slept += 0 if now.is_busy else POLL_SECONDS
        return now

    async def _activity(self) -> Activity:
        if self.idle_cpu is not None:
            return Activity()
        before = procfs.descendants_cpu(self._init)
        seen = await self._ask({"do": "activity"})
        cpu = procfs.descendants_cpu(self._init)
        return Activity(
            frozenset(seen["programs"]),
            frozenset(seen["jobs"]),
            seen["sockets"],
            is_busy=bool(seen["programs"]) and (seen["busy"] or cpu != before),
            cpu=cpu - self.cpu_after_command,
        )
