"""A time limit for the policy's code that does not run while a busy machine keeps it waiting."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator


def _reading(pid: int) -> tuple[float, float]:
    """Two clocks of a process: the time less its waiting for a core, and the CPU of its threads."""
    waited = cpu = 0.0
    with contextlib.suppress(OSError):  # Without scheduler statistics, the first is the wall clock.
        cpu = time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(pid) would return.
        with open(f"/proc/{pid}/schedstat", "rb", buffering=0) as statistics:
            waited = int(statistics.read(128).split()[1]) / 1e9
    return time.monotonic() - waited, cpu


@contextlib.asynccontextmanager
async def fair_timeout(pid: int, seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, once either clock of the process has advanced by `seconds`."""
    loop, started = asyncio.get_running_loop(), _reading(pid)
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        left = seconds - max(now - then for now, then in zip(_reading(pid), started, strict=True))
        if left > 0:
            timer = loop.call_later(max(left, 0.05), check)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(seconds, check)
        try:
            yield
        finally:
            timer.cancel()
