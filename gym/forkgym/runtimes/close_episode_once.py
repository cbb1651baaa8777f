"""Closes each episode exactly once, even if a call into it was cancelled and is still running.

What happens to a call that is still running depends on where it runs:

- A blocking method in the service continues, because a thread cannot be stopped. An async one is
  cancelled, a `reset` only after 2 s, and its `asyncio.to_thread` calls are waited for. Both waits
  end after `env_timeout`, and at least 60 s.
- A method in a process gets a `KeyboardInterrupt` after 15 s, and the process is killed after 25 s,
  or at once if it has no `close()`.
- A step in a sandbox is killed, and `close()` runs on the restored state.

At most `max_episodes` instances wait in this way, or 256 if that is more.

When the service shuts down, it waits only 5 s for such calls.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection
from typing import Any, Protocol

from forkgym.errors import GymError
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.settings import RuntimeSettings

log = logging.getLogger("forkgym")

CANCEL_SECONDS = 0.5  # A cancelled caller waits this long for close(), which then goes on alone.
STOP_GRACE_SECONDS = 3.0
STOP_SECONDS = 5.0
MIN_WAITING_LIMIT = 256


class Closable(Protocol):
    """Stands for an environment instance that has begun a reset, or for a copy of one."""

    @property
    def running(self) -> str:
        """Return the name of the method that is running on the instance, or an empty string."""
        ...

    def grace_periods(self) -> tuple[float, float]:
        """Return the seconds to wait for the running method before `interrupt`, and after it."""
        ...

    def interrupt(self) -> None:
        """Ask the running method to stop, if that is possible."""
        ...

    async def idle(self) -> None:
        """Wait until no method is running."""
        ...

    async def run_close(self) -> None:
        """Call the environment's `close()`."""
        ...

    def release(self) -> None:
        """Free the instance's thread or process."""
        ...


class Closer:
    """Tracks the open instances of one environment. `has_close` says if it defines `close()`."""

    def __init__(self, env_name: str, has_close: bool, settings: RuntimeSettings) -> None:
        self._env_name, self._has_close = env_name, has_close
        self._waiting_limit = max(settings.max_episodes, MIN_WAITING_LIMIT)
        self._open: set[Closable] = set()
        self._closing: set[asyncio.Task[Any]] = set()
        # These instances wait for a running method before they can close. The oldest comes first.
        self._waiting: dict[Closable, asyncio.Task[Any]] = {}

    def track(self, instance: Closable) -> None:
        self._open.add(instance)

    async def close(self, instance: Closable) -> None:
        """Close `instance`, and raise `EnvironmentFailure` if its `close()` fails.

        If one of its methods goes on running, return soon and close it in the background.
        """
        if (task := self._begin(instance)) is None:
            return
        try:
            if instance in self._waiting:
                await asyncio.wait([task], timeout=CANCEL_SECONDS)
            else:
                await wait_for_cleanup([task])
        except asyncio.CancelledError:
            task.add_done_callback(self._log_failure)
            raise
        if not task.done():
            task.add_done_callback(self._log_failure)
        elif not task.cancelled() and (error := task.result()):
            raise error

    async def abandon(self, instance: Closable) -> None:
        """Close `instance` and only log a failure, as the caller has its own error to raise."""
        try:
            await self.close(instance)
        except EnvironmentFailure as error:
            self._warn(f"close() failed: {error.for_log()}")

    async def stop(self) -> None:
        """Close whatever is still open, and log each instance that does not finish in time."""
        for instance in list(self._open):
            if task := self._begin(instance):
                task.add_done_callback(self._log_failure)
        if self._closing:
            await asyncio.wait(self._closing, timeout=STOP_GRACE_SECONDS)
        for instance in self._waiting:
            instance.interrupt()
        if self._closing:
            await asyncio.wait(self._closing, timeout=STOP_SECONDS - STOP_GRACE_SECONDS)
        for task in self._closing:
            task.cancel("forkgym is stopping")
        if self._closing:
            await asyncio.wait(self._closing)

    def _begin(self, instance: Closable) -> asyncio.Task[EnvironmentFailure | None] | None:
        if instance not in self._open:
            return None
        self._open.remove(instance)
        if not self._has_close:
            instance.interrupt()
            instance.release()
            return None
        task = asyncio.create_task(self._close(instance))
        self._closing.add(task)
        task.add_done_callback(self._closing.remove)
        if instance.running:
            self._waiting[instance] = task
            if len(self._waiting) > self._waiting_limit:
                oldest = self._waiting.pop(next(iter(self._waiting)))
                # The cancel is deferred, since a task cancelled before it starts releases nothing.
                reason = f"{self._waiting_limit} later episodes are waiting to close too"
                task.get_loop().call_soon(oldest.cancel, reason)
        return task

    async def _close(self, instance: Closable) -> EnvironmentFailure | None:
        try:
            if await self._becomes_idle(instance):
                await instance.run_close()
        except EnvironmentFailure as error:
            return error
        except (GymError, OSError) as error:
            return EnvironmentFailure(str(error))
        except asyncio.CancelledError as cancel:
            method = instance.running or "close"
            reason = str(cancel) or "forkgym is stopping"
            self._warn(f"{method}() is still running, and {reason}.")
            raise
        finally:
            instance.interrupt()
            instance.release()
        return None

    async def _becomes_idle(self, instance: Closable) -> bool:
        try:
            if not (method := instance.running):
                return True
            grace, extra = instance.grace_periods()
            if await _idle_within(instance, CANCEL_SECONDS):
                return True
            log.info(
                "An episode of %s has ended while its %s() is still running. Its close() will be "
                "called when that returns, if it does within %g s.",
                *(self._env_name, method, grace + extra),
            )
            if await _idle_within(instance, grace):
                return True
            instance.interrupt()
            if await _idle_within(instance, extra):
                return True
            self._warn(f"{method}() was still running {grace + extra:g} s after the episode ended.")
            return False
        finally:
            self._waiting.pop(instance, None)

    def _log_failure(self, task: asyncio.Task[EnvironmentFailure | None]) -> None:
        if not task.cancelled() and (error := task.result()):
            self._warn(f"close() failed: {error.for_log()}")

    def _warn(self, cause: str) -> None:
        log.warning(
            "An episode of %s was not closed, so what its close() releases may be left behind: %s",
            *(self._env_name, cause),
        )


async def wait_for_cleanup(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Wait for `tasks`, but only briefly if the caller is cancelled. They are never cancelled."""
    if tasks:
        caller = asyncio.current_task()
        await asyncio.wait(
            tasks, timeout=CANCEL_SECONDS if caller and caller.cancelling() else None
        )


async def _idle_within(instance: Closable, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await instance.idle()
    except TimeoutError:
        return False
    return True
